"""The assembler checks what each routine says that it clobbers, and what must follow it."""

import re

import pytest
from zeroize_patches.errors import EncodingError
from zeroize_patches.x86_64.assembler import Assembly
from zeroize_patches.x86_64.wiping import tripwire
from zeroize_rewrite import Options, VerificationError, rewrite
from zeroize_rewrite._core.pipeline import prepare
from zeroize_rewrite._progress import SILENT

POPS_ITS_ARGUMENT = " / .routine g / .clobbers r10, r11 / xor r11d, r11d / ret 8"
# The body of a routine, and exactly the registers that it clobbers.
BODIES = {
    "part of a register": ("mov cl, 1 / ret", "rcx"),
    "implicit operands": ("mul rsi / ret", "rax, rdx"),
    "system call": ("syscall / ret", "r11, rax, rcx"),
    "encoded by hand": (".bytes 31f6 / ret", "rsi"),
    "saved": ("push rbx / xor ebx, ebx / xor eax, eax / pop rbx / ret", "rax"),
    "popped in the wrong order": ("push rsi / push rdi / pop rsi / pop rdi / ret", "rdi, rsi"),
    "saved word overwritten": ("push rbx / mov byte ptr [rsp + 1], 0 / pop rbx / ret", "rbx"),
    "saved on one path": ("push rbx / xor ebx, ebx / je @rare / pop rbx / ret / rare: / add rsp, 8 / ret", "rbx"),
    "frame": ("push rbp / mov rbp, rsp / sub rsp, rax / xor eax, eax / leave / ret", "rax"),
    "loop": ("again: / mov rsi, rdi / mov rdi, rdx / jne @again / ret", "rdi, rsi"),
    "callee's declaration": (f"push rbx / push 1 / call @g / pop rbx / ret{POPS_ITS_ARGUMENT}", "r10, r11"),
    "tail jump": (f"jmp @g{POPS_ITS_ARGUMENT}", "r11"),
    "routine that it falls into": (f".falls_into g / nop{POPS_ITS_ARGUMENT}", "r11"),
    "call through a pointer": ("call rax / ret", "r10, r11, r8, r9, rax, rcx, rdi, rdx, rsi"),
}


def link(source):
    assembly = Assembly()
    assembly.add(source.replace(" / ", "\n"))
    return assembly.link(0, {})


@pytest.mark.parametrize("name", BODIES)
def test_a_routine_must_declare_each_register_that_it_clobbers(name):
    body, clobbered = BODIES[name]
    link(f".routine f / .clobbers {clobbered} / {body}")
    with pytest.raises(EncodingError, match=f"the routine f clobbers {clobbered} without"):
        link(f".routine f / .clobbers nothing / {body}")


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (".routine f / nop / .routine g / ret", "f runs past its end"),
        (".routine f / je @f", "f runs past its end"),
        (".routine f / .falls_into g / ret / .routine g / ret", "f does not fall into g"),
        (".routine f / .falls_into g / nop / .routine h / ret / .routine g / ret", "g must come straight after f"),
        (".routine f / .falls_into g / nop / .align 16 / .routine g / ret", "g must come straight after f"),
        (".routine f / .scratch r11 / mov r10, r11 / .end_scratch / ret", "a piece of f clobbers r10"),
        (".routine f / .clobbers eax / ret", "eax is not a general register"),
    ],
)
def test_a_wrong_declaration_is_rejected(source, complaint):
    with pytest.raises(EncodingError, match=complaint):
        link(source)


def test_a_rewrite_stops_at_a_wrong_declaration(workshop, monkeypatch):
    emit = tripwire.arm
    monkeypatch.setattr(tripwire, "arm", lambda settings: emit(settings).replace("pop rax", "pop rcx"))
    with pytest.raises(VerificationError, match="the routine probe clobbers rax, rcx"):
        rewrite(workshop.library("small"), dry_run=True)


def test_every_shared_routine_that_is_called_declares_its_clobbers(workshop):
    options = Options(isolate_heap=True, distrust_hints=True, returns="scalar")
    (outcome,) = prepare([workshop.library("resizes")], None, options, True, SILENT)
    assembly = outcome.hardened.assembly
    called = {label for at, _, label in assembly._references if assembly.code[at - 1] == 0xE8}
    silent = {routine.name for routine in assembly.routines if routine.name in called and routine.clobbers is None}
    # A trampoline keeps to the psABI. The other two reach instructions of APX, which iced-x86 cannot decode.
    assert {name for name in silent if not re.match("entry_|isolated_", name)} == {"clear_apx", "unwind_wipe"}
