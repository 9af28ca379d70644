"""Clears the registers in which earlier callees have left data, before code outside the file can save them."""

import hashlib

from zeroize_patches.specs import UPPER_XMM0, Additions, Settings
from zeroize_patches.x86_64.processor import AVX

from . import callers
from .registers import high_vectors

JUMP_TO_R11 = ".bytes 3e41ffe3 ; notrack jmp r11"


def _label(registers: tuple[str, ...]) -> str:
    return f"clear_{hashlib.sha256(repr(registers).encode()).hexdigest()[:8]}"


def clearing(registers: tuple[str, ...]) -> str:
    return f"call @{_label(registers)}" if registers else ""


def callback_label(registers: tuple[str, ...]) -> str:
    """Jumps on to the address in r11, and clears them first if that lies outside the file."""
    return f"{_label(registers)}_for_callback"


def routines(additions: Additions) -> str:
    at_sites = {site.clears for site in additions.callback_sites if site.clears}
    others = {stub.clears for stub in additions.stubs} | {jump.clears for jump in additions.pointer_jumps}
    lines = [_clear(_label(each), each, additions.settings) for each in sorted(others - {()})]
    lines += [_for_callback(each, additions.settings) for each in sorted(at_sites)]
    return "\n".join([*lines, f".routine clear_high\n.clobbers nothing\n{high_vectors()}\nret"])


def _for_callback(registers: tuple[str, ...], settings: Settings) -> str:
    name = callback_label(registers)
    return f"""
    .routine {name}
        push rax
        .cfa rsp, 16
        {callers.in_this_file("rax", "r11")}
        pop rax
        .cfa rsp, 8
        jb @{name}.go
        call @{name}.clear
    {name}.go:
        {JUMP_TO_R11}
    {_clear(f"{name}.clear", tuple(each for each in registers if each != "r11"), settings)}
    """


def _clear(name: str, registers: tuple[str, ...], settings: Settings) -> str:
    vectors = [each for each in registers if each.startswith("xmm")]
    general = [each for each in registers if "xmm" not in each and "general" in settings.clear]
    lines = [f".routine {name}", *(f"xor {each}, {each}" for each in general)]
    if "vector" not in settings.clear:
        return "\n".join([*lines, "ret"])
    avx, sse = [f"vpxor {each}, {each}, {each}" for each in vectors], [f"xorps {each}, {each}" for each in vectors]
    if UPPER_XMM0 in registers:
        avx, sse = [*avx, "vmovq xmm0, xmm0"], [*sse, "movq xmm0, xmm0"]
    level = f"cmp dword ptr [rip + @level], {AVX}\njb @{name}.sse"
    return "\n".join([*lines, level, *avx, "ja @clear_high\nret", f"{name}.sse:", *sse, "ret"])
