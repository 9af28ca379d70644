"""The outer trampoline of an isolated entry point: it moves to a private stack and calls the ordinary one there."""

from zeroize_patches.specs import Isolated, SecretOutput, Trampoline
from zeroize_patches.x86_64 import caller_stack
from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT, ARGUMENTS, PAGE
from zeroize_patches.x86_64.domains import OUTER_FRAME, PROTECTS_HEAP, SAVED_AT
from zeroize_patches.x86_64.system import die, saving, test_readable
from zeroize_patches.x86_64.wiping.frames import FRAME
from zeroize_patches.x86_64.wiping.inner_frames import copy_area, copy_arguments

from .private_stacks import SAVED_RBX, SWITCHED, erase

# Room on the private stack for outputs whose length is an argument.
LONGEST_OUTPUT = 16 << 20
# For each output, on the private stack: the caller's pointer, ours, the length.
_NOTE = 24
_UNROLLED = 256
_CALLER_STACK_CALL_WORDS = 10  # that it pushes on the private stack


def outer(name: str, inner: str, entry: Trampoline, isolated: Isolated, endbr: str, after_call: str) -> str:
    area = copy_area(isolated.stack_arguments)
    outputs = list(enumerate(isolated.outputs))
    # With outputs, rbx holds the top of what is ours on the private stack.
    notes = f"mov rbx, rsp\nsub rsp, {copy_area(_NOTE * len(outputs) + 24)}"
    wipe = _wipe_up_to_rbx(name) if outputs else _wipe_arguments(isolated.stack_arguments, name)
    forward = copy_arguments(f"{name}.forward", isolated.stack_arguments, ("rbp", 16), ("rsp", 0))
    if isolated.copy_size_is_upper_bound:
        forward = f"mov r11d, {isolated.stack_arguments}\ncall @copy_generously"
    is_nested, protect, call = f"call @find_own_stack\njne @{inner}", "", f"call @{inner}"
    if isolated.protects_heap:
        protect = f"mov byte ptr [rbx + {PROTECTS_HEAP}], 1"
        is_nested = f"call @find_own_stack\nje @{name}.own\ncmp byte ptr [r11 + {PROTECTS_HEAP}], 0\njne @{inner}"
        is_nested += f"\n{name}.own:"
    if isolated.caller_stack_call:
        call = f"lea r11, [rip + @{inner}]\ncall @{caller_stack.label(isolated.caller_stack_call)}"
        wipe += f"\n{erase(_CALLER_STACK_CALL_WORDS)}"
    pad = f"""
        .landing {name}.back
        {endbr}
        {wipe.replace(f"{name}.", f"{name}.thrown.")}
        jmp @give_back_and_resume
    """
    return f"""
        {"" if outputs else is_nested}
        push rbp
        .cfa rsp, 16
        mov rbp, rsp
        {FRAME}
        sub rsp, {OUTER_FRAME}
        mov qword ptr [rbp - {SAVED_AT["rbx"]}], rbx
        {SAVED_RBX}
        call @take_stack
        mov rsp, r11
        {SWITCHED}
        {protect}
        {notes if outputs else ""}
        {"".join(_copy_in(f"{name}.in{index}", output, _NOTE * (index + 1) + 24) for index, output in outputs)}
        {f"sub rsp, {area}" if area else ""}
        {forward}
        {"".join(_substitute(output, _NOTE * (index + 1) + 24) for index, output in outputs)}
        {call}
    {name}.back:
        {"".join(_copy_out(f"{name}.out{index}", _NOTE * (index + 1) + 24, entry) for index, _ in outputs)}
        {after_call}
        {wipe}
        jmp @give_back
        {pad if entry.unwinds else ""}
    """


def _wipe_arguments(size: int, name: str) -> str:
    """And the return address below them. The inner trampoline has left r10 zero, but the unwinder has not."""
    if size <= _UNROLLED:
        return "\n".join(f"mov qword ptr [rsp + {n}], 0".replace("+ -", "- ") for n in range(-8, size, 8))
    return f"mov ecx, {size + 8}\n{name}.wipe:\nmov qword ptr [rsp + rcx - 16], 0\nsub ecx, 8\njne @{name}.wipe"


def _wipe_up_to_rbx(name: str) -> str:
    return f"""
        mov rcx, rbx
    {name}.wipe:
        sub rcx, 8
        mov qword ptr [rcx], 0
        cmp rcx, rsp
        jae @{name}.wipe
    """


def _argument(position: int) -> str:
    return ARGUMENTS[position - 1] if position <= len(ARGUMENTS) else f"qword ptr [rbp + {16 + 8 * (position - 7)}]"


def _moving(source: int, target: int, note: int) -> str:
    """Copies with no register holding the bytes; the three that it needs are kept just below rbx."""
    registers = list(enumerate(("rsi", "rdi", "rcx"), 1))
    return "\n".join(
        [
            *(f"mov qword ptr [rbx - {8 * n}], {register}" for n, register in registers),
            f"mov rsi, qword ptr [rbx - {note - source}]",
            f"mov rdi, qword ptr [rbx - {note - target}]",
            f"mov rcx, qword ptr [rbx - {note - 16}]",
            "rep movsb byte ptr [rdi], byte ptr [rsi]",
            *(f"mov {register}, qword ptr [rbx - {8 * n}]" for n, register in registers),
        ]
    )


def _copy_in(name: str, output: SecretOutput, note: int) -> str:
    """The old content too, so that bytes which the function does not write go back unchanged."""
    length = output.length if output.length_argument is None else _argument(output.length_argument)
    return f"""
        mov r11, {_argument(output.argument)}
        mov qword ptr [rbx - {note}], r11
        mov qword ptr [rbx - {note - 8}], r11
        test r11, r11
        je @{name}.null
        mov r11, {length}
        {"mov r11d, r11d" if output.has_narrow_length else ""}
        cmp r11, {LONGEST_OUTPUT}
        ja @output_too_long
        mov qword ptr [rbx - {note - 16}], r11
        sub rsp, r11
        and rsp, {-ARGUMENT_ALIGNMENT}
        mov qword ptr [rbx - {note - 8}], rsp
        {_moving(0, 8, note)}
    {name}.null:
    """


def _substitute(output: SecretOutput, note: int) -> str:
    if output.argument <= len(ARGUMENTS):
        return f"mov {_argument(output.argument)}, qword ptr [rbx - {note - 8}]\n"
    return f"mov r11, qword ptr [rbx - {note - 8}]\nmov qword ptr [rsp + {8 * (output.argument - 7)}], r11\n"


def _copy_out(name: str, note: int, entry: Trampoline) -> str:
    result = f"""
        mov rcx, rax                    ; a pointer into our copy goes back as one into the caller's buffer
        sub rcx, qword ptr [rbx - {note - 8}]
        cmp rcx, qword ptr [rbx - {note - 16}]
        ja @{name}.null
        add rcx, qword ptr [rbx - {note}]
        mov rax, rcx
    """
    return f"""
        cmp qword ptr [rbx - {note}], 0
        je @{name}.null
        {_moving(8, 0, note)}
        {result if entry.clearing.results.rax == 8 else ""}
    {name}.null:
    """


def routines() -> str:
    names = ("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r10")
    push, pop = saving(*names)
    return f"""
    .routine copy_generously            ; r11 bytes of arguments, at most a page, or up to the end of the caller's stack
        .clobbers r11
        {push}
        mov r8, r11
        lea rsi, [rbp + r8 + 15]
        and rsi, {-PAGE}
        lea rax, [rbp + 8]
        cmp rsi, rax
        jbe @copy_generously.copy
        {test_readable()}
        jne @copy_generously.copy
        lea r8, [rsi - 16]
        sub r8, rbp
        jmp @copy_generously.copy
    copy_generously.word:
        mov rax, qword ptr [rbp + r8 + 16]
        mov qword ptr [rsp + r8 + {8 + 8 * len(names)}], rax
    copy_generously.copy:
        sub r8, 8
        jae @copy_generously.word
        {pop}
        {erase(len(names))}
        ret
    {die("output_too_long", f"a secret output is longer than {LONGEST_OUTPUT >> 20} MiB")}
    """
