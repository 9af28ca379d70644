"""Clears the scratch registers that this processor has, then goes on to the wipe."""

from zeroize_patches.specs import Clearing, Settings
from zeroize_patches.x86_64.abi import Results
from zeroize_patches.x86_64.processor import AVX

from . import known_callers
from .frames import FRAME, quick_release
from .wipe import ZERO, wipe_label

_X87_REGISTERS = 8
_MICROSOFT_SAVED = range(6, 16)


def trim_integers(results: Results, settings: Settings) -> str:
    if "general" not in settings.clear:
        return ""
    extend = "movsx" if results.signed else "movzx"
    rax = {0: "xor eax, eax", 1: f"{extend} eax, al", 2: f"{extend} eax, ax", 4: "mov eax, eax", 8: ""}
    rdx = {0: "", 4: "mov edx, edx", 8: ""}  # `finish` clears the whole of it, which keeps most trampolines short
    return f"{rax[results.rax]}\n{rdx[results.rdx]}"


def finish_label(clearing: Clearing) -> str:
    """Entry points that differ only in the width of their integer results share a routine, and trim those first."""
    results = clearing.results
    x87 = f"_st{results.x87}" if clearing.x87 else ""
    return (
        f"finish_{results.xmm0}_{results.xmm1}{x87}{'_rdx' if results.rdx else ''}{'_ms' if clearing.microsoft else ''}"
    )


def leave_label(clearing: Clearing) -> str:
    return f"leave_{finish_label(clearing)}"


def _low_vectors(clearing: Clearing, settings: Settings, has_avx: bool) -> str:
    v = "v" if has_avx else ""  # the VEX forms zero the register above what they write
    kept = {0: clearing.results.xmm0, 1: clearing.results.xmm1}
    kept |= dict.fromkeys(_MICROSOFT_SAVED, 16) if clearing.microsoft else {}
    lines = []
    for number in range(16) if "vector" in settings.clear else [ZERO]:
        xmm = f"xmm{number}"
        lines += {
            0: [f"vpxor {xmm}, {xmm}, {xmm}" if has_avx else f"xorps {xmm}, {xmm}"],
            4: [f"{v}movd r8d, {xmm}", f"{v}movd {xmm}, r8d"],
            8: [f"{v}movq {xmm}, {xmm}"],
            16: [f"vmovaps {xmm}, {xmm}"] if has_avx else [],
            32: [f"vmovaps ymm{number}, ymm{number}"] if has_avx else [],
            64: [],
        }[kept.get(number, 0)]
    return "\n".join(lines)


def high_vectors() -> str:
    """Clears the registers that only AVX-512 has."""
    vectors = [f"vpxord zmm{n}, zmm{n}, zmm{n}" for n in range(16, 32)]
    return "\n".join(vectors + [f"kxorw k{n}, k{n}, k{n}" for n in range(8)])


def clear_x87(free: int = _X87_REGISTERS) -> str:
    return "fldz\n" * free + "fstp st(0)\n" * free


def clear_apx() -> str:
    """Clears r16 to r31, which Keystone cannot encode. Every processor that has them has AVX-512."""
    xors = (bytes([0xD5, 0x55 if n >= 24 else 0x50, 0x31, 0xC0 + 9 * (n % 8)]) for n in range(16, 32))
    return f".routine clear_apx\n.bytes {b''.join(xors).hex()}\nret"


def finish(clearing: Clearing, settings: Settings, is_tracked: bool, knows_callers: bool = False) -> str:
    """Clears the registers and goes on to the wipe. It is entered by a jump, in a frame on rbp,
    with the bytes to wipe below that frame in rcx. That number is negated if the tripwire is sparse.

    With `is_tracked`, a tracked frame can enter at `leave_label`, which finds that length.
    """
    name, vectors = finish_label(clearing), "vector" in settings.clear
    free = _X87_REGISTERS - clearing.results.x87 if clearing.x87 and vectors else 0
    general = "xor esi, esi\nxor edi, edi" if "general" in settings.clear and not clearing.microsoft else ""
    rest = clear_x87(free) + general
    rest += "\nxor edx, edx" if "general" in settings.clear and not clearing.results.rdx else ""
    wipe = wipe_label(min(settings.step, 32), has_avx=True) if settings.step < 64 else "wipe_widest"
    with_avx = f"{_low_vectors(clearing, settings, has_avx=True)}\n{rest}\njmp @{wipe}"
    apx = f"cmp byte ptr [rip + @has_apx], 0\njne @{name}.apx" if "general" in settings.clear else ""
    usual, rare = quick_release(leave_label(clearing), settings)
    leave = f".routine {leave_label(clearing)}\n.falls_into {name}\n{FRAME}\n{usual}"
    ask, asking = known_callers.in_finish(name, clearing) if knows_callers else ("", "")
    # A taken branch costs as much as clearing several registers, so each kind of processor runs straight through.
    return f"""
    .align 64
    {leave if is_tracked else ""}
    .routine {name}
        {FRAME}
        {ask}
        cmp dword ptr [rip + @level], {AVX}
        jne @{name}.other
        {with_avx}
    {name}.other:
        jb @{name}.sse
        {apx}
    {name}.avx512:
        {high_vectors() if vectors else ""}
        {with_avx}
    {name}.apx:
        call @clear_apx
        jmp @{name}.avx512
    {name}.sse:
        {_low_vectors(clearing, settings, has_avx=False)}
        {rest}
        jmp @{wipe_label(min(settings.step, 16), has_avx=False)}
        {asking}
        {rare if is_tracked else ""}
    """
