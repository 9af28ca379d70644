"""Clears the result registers that the code at the return address was seen not to read.

Only an examined site in a file that runtime/known_callers has recognised is in the table. Any other caller, whenever
it is loaded and however it got the function's address, gets every register that may hold a result.
"""

import struct
from itertools import groupby

from zeroize_patches.caller_specs import MOST_HOPS, KnownCallers, KnownSite, ResultPart
from zeroize_patches.specs import Clearing
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.processor import AVX

IMPORTS = ("dl_iterate_phdr", "__cxa_atexit")
_FILE = struct.Struct("<QQIIHHHxx")
_SITE = struct.Struct("<IHBBIi")  # offset, row, passed on, unread, return address with flags, saved rbp
_IS_LAST, _IS_FROM_RBP = 1, 2
_UNREAD, _HOPS = 8, 16  # bits of r9 at which these start. Below them are the parts that are still undecided
_X87_REGISTERS = 8


def start(callers: KnownCallers) -> str:
    return f"""
    .routine start_known_callers
        .clobbers caller_saved
        lea rdi, [rip + @known_files]
        mov esi, {len(callers.files)}
        jmp @find_known_callers
    .embed known_callers, caller_places
    .align 8
    known_files:
    .data {b"".join(_FILE.pack(*file) for file in callers.files).hex()}
    """


def _calling(name: str, keeps_rsi_and_rdi: bool, keeps_x87: bool) -> str:
    call = "push rsi\npush rdi\ncall @clear_unread\npop rdi\npop rsi" if keeps_rsi_and_rdi else "call @clear_unread"
    zeros = "fldz\n" * _X87_REGISTERS + "fstp st(0)\n" * _X87_REGISTERS
    x87 = f"test r9d, {ResultPart.X87 << _UNREAD}\nje @{name}.has_x87\n{zeros}{name}.has_x87:"
    return f"{call}\n{x87}" if keeps_x87 else call


def in_finish(name: str, clearing: Clearing) -> tuple[str, str]:
    """Gives the start of a `finish` routine, and the part that lies out of its way."""
    test = f"cmp byte ptr [rip + @has_known_callers], 0\njne @{name}.known\n{name}.clear:"
    call = _calling(name, clearing.microsoft, bool(clearing.results.x87))
    return test, f"{name}.known:\n{call}\njmp @{name}.clear"


def after_isolated_call(name: str, clearing: Clearing) -> str:
    """There `finish` has seen only the switch's return address. It has wiped already, so this leaves nothing."""
    zeros = [f"mov qword ptr [rsp - {offset}], 0" for offset in (8, 16, 24)]
    cleaning = "\n".join(zeros + [f"xor r{number}d, r{number}d" for number in range(8, 12)])
    return f"""
        cmp byte ptr [rip + @has_known_callers], 0
        je @{name}.unknown
        {_calling(name, True, bool(clearing.results.x87))}
        {cleaning}
    {name}.unknown:
    """


def _table(sites: tuple[KnownSite, ...], buckets: int) -> tuple[bytes, bytes]:
    """The loader moves a file by whole pages, so the low bits of a return address choose its bucket."""
    rows, firsts = [_SITE.pack(0, 0, 0, 0, _IS_LAST, 0)], [0] * buckets  # nothing returns to a file's first byte
    for bucket, group in groupby(sorted(sites, key=lambda site: site.offset % buckets), lambda s: s.offset % buckets):
        firsts[bucket], members = len(rows), list(group)
        for site in members:
            flags = (_IS_LAST if site is members[-1] else 0) | (_IS_FROM_RBP if site.is_from_rbp else 0)
            saved_rbp = -1 if site.saved_rbp is None else site.saved_rbp
            rows.append(
                _SITE.pack(site.offset, site.row, site.passed_on, site.unread, site.return_address | flags, saved_rbp)
            )
    return b"".join(rows), struct.pack(f"<{buckets}H", *firsts)


def _unless_unread(part: ResultPart, then: str) -> str:
    return f"test r9d, {part << _UNREAD}\nje @clear_unread.{then}"


def _vectors(has_avx: bool) -> str:
    name = "avx" if has_avx else "sse"

    def zero(xmm: str) -> str:
        return f"vpxor {xmm}, {xmm}, {xmm}" if has_avx else f"xorps {xmm}, {xmm}"

    return f"""
    clear_unread.{name}:
        {_unless_unread(ResultPart.XMM1, f"{name}_xmm0")}
        {zero("xmm1")}
    clear_unread.{name}_xmm0:
        {_unless_unread(ResultPart.XMM0_WIDE, f"{name}_done")}
        {"vmovaps xmm0, xmm0" if has_avx else ""}
        {_unless_unread(ResultPart.XMM0_HIGH, f"{name}_done")}
        {"v" if has_avx else ""}movq xmm0, xmm0
        {_unless_unread(ResultPart.XMM0_LOW, f"{name}_done")}
        {zero("xmm0")}
    clear_unread.{name}_done:
        ret
    """


def clear_unread(callers: KnownCallers) -> str:
    """It is called in a frame on rbp. It leaves the unread parts in r9, and writes nothing to the stack."""
    buckets = min(1 << (2 * len(callers.sites)).bit_length(), PAGE)
    sites, firsts = _table(callers.sites, buckets)
    return f"""
    .align 64
    .routine clear_unread
        .clobbers rax, rdx, rsi, rdi, r8, r9, r10, r11
        lea rdi, [rbp + 16]                     ; rsp and rbp as they will be at the return site
        mov rsi, qword ptr [rbp]
        mov r9d, {sum(ResultPart)}
    clear_unread.look_up:
        mov r8d, dword ptr [rdi - 8]
        and r8d, {buckets - 1}
        lea r10, [rip + @known_buckets]
        movzx r8d, word ptr [r10 + r8*2]
        shl r8d, {_SITE.size.bit_length() - 1}
        lea r10, [rip + @known_sites]
        add r10, r8
    clear_unread.compare:
        movzx r8d, word ptr [r10 + 4]
        lea r11, [rip + @caller_places]
        mov r11, qword ptr [r11 + r8*8]
        test r11, r11
        je @clear_unread.other
        mov r8d, dword ptr [r10]
        add r11, r8
        cmp r11, qword ptr [rdi - 8]
        jne @clear_unread.other
        movzx r8d, byte ptr [r10 + 7]
        and r8d, r9d
        shl r8d, {_UNREAD}
        or r9d, r8d
        and r9b, byte ptr [r10 + 6]
        jne @clear_unread.hop
    clear_unread.decided:
        {_unless_unread(ResultPart.RAX, "rdx")}
        xor eax, eax
    clear_unread.rdx:
        {_unless_unread(ResultPart.RDX, "vectors")}
        xor edx, edx
    clear_unread.vectors:
        cmp dword ptr [rip + @level], {AVX}
        jb @clear_unread.sse
        {_vectors(has_avx=True)}
        {_vectors(has_avx=False)}
    clear_unread.other:
        test byte ptr [r10 + 8], {_IS_LAST}
        jne @clear_unread.decided
        add r10, {_SITE.size}
        jmp @clear_unread.compare
    clear_unread.hop:
        add r9d, {1 << _HOPS}
        cmp r9d, {MOST_HOPS + 1 << _HOPS}
        jae @clear_unread.decided
        mov r8d, dword ptr [r10 + 8]
        test r8b, {_IS_FROM_RBP}
        cmovne rdi, rsi
        movsxd r11, dword ptr [r10 + 12]
        test r11, r11
        js @clear_unread.same_rbp
        mov rsi, qword ptr [rdi + r11]
    clear_unread.same_rbp:
        and r8d, {0x7FFFFFFF & -8}
        lea rdi, [rdi + r8 + 8]
        jmp @clear_unread.look_up
    .align 16
    known_sites:
    .data {sites.hex()}
    known_buckets:
    .data {firsts.hex()}
    """
