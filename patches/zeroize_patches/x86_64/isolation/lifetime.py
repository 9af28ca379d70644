"""Sets a domain up as the file loads, and takes it down as the file is closed."""

from zeroize_patches.specs import Isolation
from zeroize_patches.x86_64.domains import KEY, KEY_BITS, RESET_BY_FORK, domain
from zeroize_patches.x86_64.system import MADVISE, PKEY_ALLOC, PKEY_FREE, die, keeping, system_call

_DISABLE_ACCESS, _WIPE_ON_FORK = 1, 18


def routines(isolation: Isolation) -> str:
    enter, leave = keeping("rbx", "r15")
    allocate_key = f"""
        xor edi, edi
        mov esi, {_DISABLE_ACCESS}
        {system_call(PKEY_ALLOC)}
        test rax, rax
        jle @start_isolation.keyed
        mov dword ptr [r15 + {KEY}], eax
        lea ecx, [rax + rax]
        mov eax, 3
        shl eax, cl
        mov dword ptr [r15 + {KEY_BITS}], eax
    """
    require = f"cmp dword ptr [r15 + {KEY}], 0\nje @no_protection_keys"
    return f"""
    .routine start_isolation
        {enter}
        {domain("r15")}
        call @retire_stacks             ; those of calls made before now have no key
        mov rdi, r15
        mov esi, {RESET_BY_FORK}
        mov edx, {_WIPE_ON_FORK}
        {system_call(MADVISE)}
        {"" if isolation.keys == "off" else allocate_key}
    start_isolation.keyed:
        {require if isolation.keys == "require" else ""}
        {leave}
        ret
    {die("no_protection_keys", "this library was hardened to require a memory protection key, and none is available")}

    .routine end_isolation              ; at dlclose, or at exit, when other threads may still be making calls
        {enter}
        {domain("r15")}
        call @retire_stacks
        xor edi, edi
        xchg dword ptr [r15 + {KEY}], edi
        test edi, edi
        je @end_isolation.done
        {system_call(PKEY_FREE)}
    end_isolation.done:
        {leave}
        ret
    """
