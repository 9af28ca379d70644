"""Ways to break the added code on purpose."""

import re

from zeroize_patches.x86_64 import assembler, runtime
from zeroize_patches.x86_64.isolation import private_stacks
from zeroize_patches.x86_64.wiping import (
    detours,
    frames,
    inner_frames,
    marks,
    registers,
    stubs,
    trail,
    trampolines,
    tripwire,
    wipe,
)

SYSTEM_CALL = "arm.done:\npush rax\npush rcx\npush r11\nmov eax, 39\nsyscall\npop r11\npop rcx\npop rax"
# The emitter to break, the text to replace in what it emits, and what verification must say.
BREAKS = {
    "short wipe": (trampolines, "wiping", r"mov ecx, \d+", "mov ecx, 64", {"signals": "ignore"}, "left dirty"),
    "missed general register": (registers, "finish", "xor esi, esi", "", {}, "rsi is not cleared"),
    "missed SSE register": (registers, "finish", "xorps xmm9, xmm9", "", {}, "SSE2: vector register 9"),
    "missed upper half": (registers, "finish", "vpxor xmm9, xmm9, xmm9", "xorps xmm9, xmm9", {}, "AVX: vector reg"),
    "missed zmm": (registers, "finish", "vpxord zmm31, zmm31, zmm31", "", {}, "AVX-512: vector register 31"),
    "missed mask": (registers, "finish", "kxorw k3, k3, k3", "", {}, "mask or x87"),
    "missed x87": (registers, "finish", "fldz\nfstp st.0.", "", {}, "mask or x87"),
    "flags": (wipe, "wipes", "sub ecx, ecx", "xor ecx, ecx\nstc", {}, "flags are not constant"),
    "lost stack argument": (trampolines, "wiping", r"\[rbp \+ 16\]", "[rbp + 24]", {}, "stack argument is lost"),
    "lost register argument": (tripwire, "arm", "arm.done:", "arm.done:\nxor eax, eax", {}, "rax is lost"),
    "clobbered result": (registers, "finish", "xor edi, edi", "xor edi, edi\nxor eax, eax", {}, "rax is clobbered"),
    "misaligned store": (wipe, "wipes", "and r8, -32", "and r8, -16", {}, "misaligned"),
    "AVX on SSE2": (registers, "finish", "xorps xmm9, xmm9", "vpxor xmm9, xmm9, xmm9", {}, "does not exist"),
    "store below rsp": (wipe, "wipes", "mov rsp, r8", "", {}, "below the red zone"),
    "unmarkable tripwire": (wipe, "wipes", r"(r11 - 2696\]\n\s*)jne \S+", r"\1xor r10d, r10d", {}, "after a signal"),
    "mark that does nothing": (marks, "mark", r"jb @mark_slowly\n", "clc\n", {}, "no frame of its own"),
    "mark that trusts no frame": (marks, "mark", r"(find_floor.none:\s*)stc", r"\1xor ecx, ecx", {}, "left dirty|own"),
    "mark with no floor to read": (frames, "claim", r"lock cmpxchg .*", "cmp eax, eax", {}, "changes rsp|left dirty"),
    "mark whose frame clobbers": (inner_frames, "leaving", "pop r9", "pop r8", {}, "changes r9"),
    "mark whose frame stays dirty": (inner_frames, "leaving", "call @erase", "", {}, "left dirty"),
    "mark that asks for no sweep": (marks, "sweep", r"mov byte .*must_sweep.*", "", {}, "ask for a sweep"),
    "raised rsp without the wipe for its mark": (
        marks,
        "move_rsp",
        "call @erase_with_margin",
        "",
        {},
        "detour for .* left dirty",
    ),
    "exit that misses its mark": (
        detours,
        "detour",
        r"mov ecx, \d+",
        "mov ecx, 64",
        {"signals": "ignore"},
        "left dirty",
    ),
    "frame that is not handed over": (
        inner_frames,
        "hand_over",
        "jbe @hand_over.leaves",
        "jmp @hand_over.stay",
        {},
        "rsp",
    ),
    "system call": (tripwire, "arm", "arm.done:", SYSTEM_CALL, {}, "makes a system call"),
    "stub that clobbers": (stubs, "stub", "jmp @frame", "xor r9d, r9d\njmp @frame", {}, "changes r9"),
    "mark whose frame is too small": (inner_frames, "inner_frame", r"- 8\], r11d", "- 8], 8", {}, "left dirty"),
    "unbelieved mark that trusts": (
        marks,
        "mark",
        r"sub rcx, rax  ",
        "shl rax, 16\nshr rax, 16\nsub rcx, rax",
        {},
        "no frame of its own",
    ),
    "unbelieved mark that piles up": (marks, "mark", r"@tracked_frames", "@frameless_code", {}, "changes rsp"),
    "unbelieved mark without a trail": (trail, "routines", r"mov qword ptr \[rsi \+ rax\], rdi", "", {}, "left dirty"),
    "unbelieved mark without a wipe": (
        inner_frames,
        "leaving",
        "call @release",
        "call @release\nmov ecx, 64",
        {"signals": "ignore"},
        "left dirty",
    ),
    "no fence": (wipe, "wipes", "lfence", "", {"attacker": "speculative"}, "before the branches"),
    "key left open": (private_stacks, "give_back", "wrpkru", "", {"isolate": True}, "key or the signal mask"),
    "no private stack": (runtime, "trampoline", "mov rsp, r11", "sub rsp, 56", {"isolate": True}, "private stack"),
}


def break_emitter(monkeypatch, module, emitter, old, new):
    """The assembler's own checks are switched off, since these breaks are for the checkers that come after it."""
    monkeypatch.setattr(assembler, "_check_declared", lambda *arguments: None)
    monkeypatch.setattr(assembler, "_check_order", lambda *arguments: None)
    emit = getattr(module, emitter)
    monkeypatch.setattr(module, emitter, lambda *given, **named: re.sub(old, new, emit(*given, **named)))


def sample_for(name):
    if "x87" in name or "stack argument" in name or "handed" in name:
        return "conventions"
    return "depth" if "mark" in name else "small"
