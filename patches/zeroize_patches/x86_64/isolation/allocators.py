"""The stand-ins for malloc and its kin, which use the protected heap in a call that protects its blocks."""

import errno
from collections.abc import Collection

from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.domains import domain
from zeroize_patches.x86_64.heap import stand_ins
from zeroize_patches.x86_64.system import saving

_ALIGNED, _NO_THROW = "St11align_val_t", "RKSt9nothrow_t"
_NEWS = {
    f"_Zn{kind}m{aligned}{no_throw}": ("rdi", "rsi" if aligned else None)
    for kind in "wa"
    for aligned in ("", _ALIGNED)
    for no_throw in ("", _NO_THROW)
}
# The registers that hold the size and the alignment.
_PLAIN = {"malloc": ("rdi", None), "aligned_alloc": ("rsi", "rdi"), "memalign": ("rsi", "rdi"), **_NEWS}
_STRINGS, _MAPS = ("strdup", "strndup"), ("mmap", "mmap64")
ALLOCATORS = (*_PLAIN, "calloc", "posix_memalign", *_STRINGS, *_MAPS)

_REFUSED = (1 << 63) - PAGE  # a size that makes the usual allocator fail in its own way
_MAP_KIND, _MAP_FIXED, _MAP_ANONYMOUS, _MAP_GROWS, _MAP_STACK, _MAP_PRIVATE = 0xF, 0x10, 0x20, 0x100, 0x20000, 2


def routines(names: Collection[str]) -> str:
    return "".join(_stand_in(name) for name in sorted(names))


def _stand_in(name: str) -> str:
    """Outside a protecting call, and with arguments that it would refuse, each is the usual function."""
    here = stand_ins.label(name)
    if name in _PLAIN:
        body = _plain(here, *_PLAIN[name])
    elif name in _STRINGS:
        body = _string(here, is_limited=name == "strndup")
    elif name in _MAPS:
        body = _map(here, name)
    else:
        body = _aligned_into(here) if name == "posix_memalign" else _ZEROED
    return f"""
    .routine {here}
        call @is_protecting
        jae @{here}.usual
        {body}
    {here}.usual:
        jmp qword ptr [rip + @slot.{name}]
    """


_ZEROED = "mov rax, rdi\nmul rsi\njo @no_memory\nmov rdi, rax\njmp @allocate_or_fail"


def _unless_power_of_two(register: str, otherwise: str) -> str:
    return f"lea rax, [{register} - 1]\ntest rax, {register}\njne @{otherwise}"


def _plain(here: str, size: str, alignment: str | None) -> str:
    push, pop = saving("rdi", "rsi", "rdx")
    return f"""
        {_unless_power_of_two(alignment, f"{here}.usual") if alignment else ""}
        {push}
        mov rax, {alignment or 0}
        mov rdi, {size}
        mov rsi, rax
        call @allocate_protected
        {pop}
        test rax, rax
        je @{here}.failed
        ret
    {here}.failed:
        movabs {size}, {_REFUSED}
    """


def _aligned_into(here: str) -> str:
    return f"""
        {_unless_power_of_two("rsi", f"{here}.usual")}
        cmp rsi, 8
        jb @{here}.usual
        push rdi
        .cfa rsp, 16
        mov rdi, rdx
        call @allocate_protected
        pop rdi
        .cfa rsp, 8
        mov rcx, rax
        mov eax, {errno.ENOMEM}
        test rcx, rcx
        je @{here}.done
        mov qword ptr [rdi], rcx
        xor eax, eax
    {here}.done:
        ret
    """


def _string(here: str, is_limited: bool) -> str:
    push, pop = saving("rdi", "rdx", "rax")
    return f"""
        {"" if is_limited else "mov rsi, -1"}
        mov rdx, -1
    {here}.measure:
        inc rdx
        cmp rdx, rsi
        je @{here}.measured
        cmp byte ptr [rdi + rdx], 0
        jne @{here}.measure
    {here}.measured:
        {push}
        lea rdi, [rdx + 1]
        call @allocate_or_fail
        mov qword ptr [rsp], rax
        {pop}
        test rax, rax
        je @{here}.done
        mov rsi, rdi
        mov rdi, rax
        mov rcx, rdx
        rep movsb byte ptr [rdi], byte ptr [rsi]
    {here}.done:
        ret
    """


def _map(here: str, name: str) -> str:
    """Private memory that is no stack gets the key, and keeps it when its access changes."""
    push, pop = saving("r15", "rsi", "rdx")
    return f"""
        mov eax, ecx
        and eax, {_MAP_KIND | _MAP_FIXED | _MAP_ANONYMOUS | _MAP_GROWS | _MAP_STACK}
        cmp eax, {_MAP_PRIVATE | _MAP_ANONYMOUS}
        jne @{here}.usual
        {push}
        .saved r15, -16
        call qword ptr [rip + @slot.{name}]
        cmp rax, -1
        je @{here}.done
        {domain("r15")}
        mov rdi, rax
        mov rsi, qword ptr [rsp + 8]
        mov edx, dword ptr [rsp]
        call @protect
        jne @cannot_protect
        mov rax, rdi
    {here}.done:
        {pop}
        .same r15
        ret
    """
