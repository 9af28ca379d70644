"""Clears the registers in which earlier callees have left data, before code outside the file can save them."""

import hashlib

from zeroize_patches.specs import UPPER_XMM0, Additions, Settings
from zeroize_patches.x86_64.processor import AVX

from .registers import high_vectors

JUMP_TO_R11 = ".bytes 3e41ffe3 ; notrack jmp r11"


def _vectors(registers: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(each for each in registers if "xmm" in each)


def _label(vectors: tuple[str, ...]) -> str:
    return f"clear_{hashlib.sha256(repr(vectors).encode()).hexdigest()[:8]}"


def clearing(registers: tuple[str, ...], settings: Settings) -> str:
    lines = [f"xor {each}, {each}" for each in registers if "xmm" not in each and "general" in settings.clear]
    lines += [f"call @{_label(_vectors(registers))}"] if registers and "vector" in settings.clear else []
    return "\n".join(lines)


def routines(additions: Additions) -> str:
    sets = {stub.clears for stub in additions.stubs} | {each.clears for each in additions.before_callbacks}
    vectors = sorted(set(map(_vectors, sets - {()}))) if "vector" in additions.settings.clear else []
    lines = [".routine clear_leftovers", *map(_clear, vectors)] if vectors else []
    return "\n".join([*lines, f".routine clear_high\n.clobbers nothing\n{high_vectors()}\nret"])


def _clear(registers: tuple[str, ...]) -> str:
    name, whole = _label(registers), [each for each in registers if each != UPPER_XMM0]
    avx, sse = [f"vpxor {each}, {each}, {each}" for each in whole], [f"xorps {each}, {each}" for each in whole]
    if UPPER_XMM0 in registers:
        avx, sse = [*avx, "vmovq xmm0, xmm0"], [*sse, "movq xmm0, xmm0"]
    level = f"cmp dword ptr [rip + @level], {AVX}\njb @{name}.sse"
    return "\n".join([f"{name}:", level, *avx, "ja @clear_high\nret", f"{name}.sse:", *sse, "ret"])
