"""The code that stands in for an entry point under audit: it paints the stack, makes the call, and has a look.

It works on a stack of its own, so that neither its frames nor a signal that interrupts it land on the painted one.
The callee runs on the caller's own frame, and so nothing need be known about its arguments. The C of
runtime/audit finds the thread and judges the call.
"""

import struct
from collections.abc import Sequence
from itertools import chain

from zeroize_patches.x86_64.assembler import Assembly
from zeroize_patches.x86_64.embedded import stack_taken
from zeroize_patches.x86_64.wiping.inner_frames import HAND_OVER_PADDING

from . import guard, snapshot
from .layout import BLOCK, PAINT, SPARE_PROBES, Row, Tally, Thread
from .snapshot import COPY, FILL, POP_ALL, PUSH_ALL, PUSHED

AT_LOAD, SEE_THROUGH, WATCH, TALLY_PATH = "at_load", "see_through", "watch", "tally_path"
# A slot holds what a watched call needs to return.
TOP, RETURN_ADDRESS, SAVED_RBX, RECORD = 0, 8, 16, 24
_FRAME = 8 * len(PUSHED)
_RBX, _R11 = (8 * PUSHED.index(register) for register in ("rbx", "r11"))
_JUMP_BYTES = 5
_WAY_END = 45  # from the start of a probe to the end of its jump to the function
_PAINTED_WORD = int.from_bytes(bytes([PAINT]) * 4, "little", signed=True)
# libgcc tells frames apart by their address, and a trampoline's frame below this one may be as empty as this one is.
_IN_SLOT = f".cfa rsp, 12\n.is rsp, rsp, 0\n.at rip, rbx, {RETURN_ADDRESS}\n.at rbx, rbx, {SAVED_RBX}"


def probe_label(target: int) -> str:
    return f"probe_{target:x}"


def way_label(probe: str) -> str:
    return f"{probe}.onward"


def spare_label(number: int) -> str:
    return f"spare_{number}"


def row_offset(index: int) -> int:
    return Tally.ROWS + index * Row.SIZE


def tally_size(targets: int) -> int:
    return row_offset(targets + SPARE_PROBES)


def assemble(
    targets: Sequence[int],
    tally_path: bytes,
    initialiser: int | None,
    saved_bytes: int,
    hand_over: int | None,
    boundary_test: int | None,
    guarded: Sequence[guard.GuardedPages],
) -> Assembly:
    """Each target is counted in the row of its index. `AT_LOAD` can replace the library's `initialiser`.

    `saved_bytes` is zero, or else the largest window, and each probe then puts back the stack that it painted.
    With a `boundary_test`, each target is a trampoline's call to that routine, and its probe replaces that call.
    """
    assembly, probe = Assembly(), _probe if boundary_test is None else _probe_in_trampoline
    settings = tally_size(len(targets)), saved_bytes, len(guarded), *chain(*guarded)
    for source in (
        _watch(puts_back=saved_bytes > 0),
        snapshot.routines(),
        guard.resume(),
        f".align 8\naudit_settings:\n.data {struct.pack(f'<{len(settings)}Q', *settings).hex()}",
        f"{TALLY_PATH}:\n.data {tally_path.hex()}00",
        ".embed audit, shut_unwatched",
        "probes:",
        *(probe(target, row_offset(index)) for index, target in enumerate(targets)),
        "probes_end:",
        ".routine spares",
        *(_spare(number, row_offset(len(targets) + number)) for number in range(SPARE_PROBES)),
    ):
        assembly.add(source)
    if boundary_test is not None:
        assembly.add(f".routine is_inside\njmp @{boundary_test:#x}")
    if hand_over is not None:
        assembly.add(_see_through(hand_over))
    if initialiser is not None:  # before the program can give up the right to open the tally
        then = guard.loader_label(initialiser)
        assembly.add(f".routine {AT_LOAD}\n.outermost\n{PUSH_ALL}\ncall @attach\n{POP_ALL}\njmp @{then}")
    return assembly


def _probe(target: int, row: int) -> str:
    name = probe_label(target)
    return f"""
    .routine {name}
        endbr64
        lea r11, [rip + @image_end]
        sub r11, qword ptr [rsp]
        cmp r11, qword ptr [rip + @image_size]
        jb @{name}.onward               ; the library's own call
        lea r11, [rip + @{name}.onward]
        jmp @watch
    {name}.onward:
        jmp @{target:#x}
        .constant {row.to_bytes(4, "little").hex()}
    """


def _probe_in_trampoline(call: int, row: int) -> str:
    """A caller inside the boundary may count on every register. Any other's are already in the saver's care."""
    name, after = probe_label(call), hex(call + _JUMP_BYTES)
    return f"""
    .routine {name}
        call @is_inside
        jb @{after}
        lea r11, [rip + @{name}.onward]
        jmp @watch
    {name}.onward:
        jmp @{name}.outside
        .constant {row.to_bytes(4, "little").hex()}
    {name}.outside:
        clc
        jmp @{after}
    """


def _spare(number: int, row: int) -> str:
    """A jump like a probe's, to the function that the tracer has put in its cell."""
    name = spare_label(number)
    return f"""
    {name}:
        jmp @{name}.on
        .constant {row.to_bytes(4, "little").hex()}
    {name}.on:
        jmp qword ptr [rip + @spare_target{number}]
    """


def _see_through(hand_over: int) -> str:
    """Replaces a probe's address, in the argument of `hand_over`, by that of the function which it watches."""
    return f"""
    .routine {SEE_THROUGH}
        .outermost
        push rax
        lea rax, [rip + @probes]
        cmp rax, qword ptr [rsp + 16]
        ja @{SEE_THROUGH}.done
        lea rax, [rip + @probes_end]
        cmp rax, qword ptr [rsp + 16]
        jbe @{SEE_THROUGH}.done
        mov rax, qword ptr [rsp + 16]
        movsxd rax, dword ptr [rax + {_WAY_END - 4}]
        add rax, {_WAY_END}
        add qword ptr [rsp + 16], rax
    {SEE_THROUGH}.done:
        pop rax
        jmp @{hand_over + HAND_OVER_PADDING:#x}
    """


def _watch(puts_back: bool) -> str:
    """r11 leads to the function. A slot holds the return address; its RECORD is the thread, or zero once free."""
    # The most that the probe puts on the caller's stack, below the return address.
    before_switch = ("attach", "find_thread", "is_new_thread", "is_own_stack")
    footprint = _FRAME + max(stack_taken("audit", function) for function in before_switch)
    repaint = "\n".join(f"mov dword ptr [rsp - {at}], {_PAINTED_WORD}" for at in range(4, footprint + 4, 4))
    save = put_back = ""
    if puts_back:  # but for the footprint, which the probe has already overwritten
        save = f"mov rsi, r14\nsub rsi, rcx\nlea rdi, [r13 + {Thread.SIZE}]\n{COPY}"
        put_back = f"mov rdi, r13\nmov rsi, r14\nmov edx, {8 + footprint}\ncall @put_back_stack"
    return f"""
    .routine {WATCH}
        .outermost
        {PUSH_ALL}
        call @attach
        test rax, rax
        je @watch.unseen
        mov r11, qword ptr [rsp + {_R11}]
        mov r12d, dword ptr [r11 + {_JUMP_BYTES}]
        add r12, rax
        call @find_thread
        mov r13, rax
        mov rdi, rax
        call @is_new_thread
        test al, al
        je @watch.measured
        mov rbp, rsp
        mov rsp, r13
        call @save_state
        mov rdi, r13
        call @measure_stack
        call @restore_state
        mov rsp, rbp
    watch.measured:
        lea r14, [rsp + {_FRAME + 8}]   ; the caller's rsp
        mov rdi, r13
        mov rsi, r14
        call @is_own_stack
        test al, al
        je @watch.foreign
        lea rsp, [r13 - {_FRAME + 8}]
        mov rbx, qword ptr [r13 + {Thread.SLOT}]
        test rbx, rbx
        je @watch.new_slot
        cmp qword ptr [r13 + {Thread.BUSY}], 0
        je @watch.begin
        mov rax, qword ptr [rbx + {TOP}]
        cmp rax, r14
        jbe @watch.give_up
        cmp rax, qword ptr [r13 + {Thread.HIGH}]
        ja @watch.give_up
        lea rcx, [rip + @image_end]     ; an open call's return address is ours, or a trampoline's
        sub rcx, qword ptr [rax - 8]
        cmp rcx, qword ptr [rip + @image_size]
        jb @watch.nested
    watch.give_up:                      ; left by longjmp or an exception, or its stack was copied away for a while
        mov qword ptr [rbx + {RECORD}], 0
    watch.new_slot:
        call @allocate_slot
        mov rbx, rax
        mov qword ptr [rbx + {RECORD}], r13
        mov qword ptr [r13 + {Thread.SLOT}], rbx
    watch.begin:
        call @open_code
        mov qword ptr [r13 + {Thread.SIGNAL_MASK}], rax
        lock inc qword ptr [r12 + {Row.CALLS}]
        mov qword ptr [r13 + {Thread.BUSY}], 1
        mov qword ptr [r13 + {Thread.ROW}], r12
        mov qword ptr [rbx + {TOP}], r14
        mov qword ptr [rsp + {_FRAME}], r14
        lea rsi, [r14 - {_FRAME + 8}]
        mov rdi, rsp
        mov ecx, {_FRAME}
        {COPY}
        mov rsi, rsp
        lea rdi, [r13 + {Thread.BEFORE}]
        call @snapshot
        mov rax, qword ptr [rsp + {_RBX}]
        mov qword ptr [rbx + {SAVED_RBX}], rax
        mov qword ptr [rsp + {_RBX}], rbx
        mov rax, qword ptr [r14 - 8]
        mov qword ptr [rbx + {RETURN_ADDRESS}], rax
        mov rcx, r14
        sub rcx, qword ptr [r13 + {Thread.LOW}]
        cmp rcx, qword ptr [r12 + {Row.WINDOW}]
        cmova rcx, qword ptr [r12 + {Row.WINDOW}]
        and rcx, {-BLOCK}
        mov qword ptr [r13 + {Thread.LENGTH}], rcx
        {save}
        mov rcx, qword ptr [r13 + {Thread.LENGTH}]
        mov rdi, r14
        sub rdi, rcx
        mov eax, {PAINT}
        {FILL}
        {POP_ALL}
        mov rsp, qword ptr [rsp]
        {_IN_SLOT}
        call r11
    watch.back:
        cmp qword ptr [rbx + {RECORD}], 0
        .outermost
        je @watch.given_up
        mov rsp, qword ptr [rbx + {RECORD}]
        push rax                        ; room for the rsp to return with
        {PUSH_ALL}
        mov r13, qword ptr [rbx + {RECORD}]
        mov r12, qword ptr [r13 + {Thread.ROW}]
        mov r14, qword ptr [rbx + {TOP}]
        mov rsi, rsp
        lea rdi, [r13 + {Thread.AFTER}]
        call @snapshot
        call @shut_code
        mov rdi, qword ptr [rip + @tally]
        mov rsi, r12
        mov rdx, r13
        mov rcx, r14
        call @compare
        {put_back}
        call @restore_state
        mov rax, qword ptr [rbx + {SAVED_RBX}]
        mov qword ptr [rsp + {_RBX}], rax
        mov rax, qword ptr [rbx + {RETURN_ADDRESS}]
        sub r14, 8
        mov qword ptr [r14], rax
        mov qword ptr [rsp + {_FRAME}], r14
        mov qword ptr [r13 + {Thread.BUSY}], 0
        {POP_ALL}
        mov rsp, qword ptr [rsp]
        ret
    watch.given_up:
        push qword ptr [rbx + {RETURN_ADDRESS}]
        mov rbx, qword ptr [rbx + {SAVED_RBX}]
        ret

    watch.nested:                       ; the outer call is judged on what this one leaves
        lea rsp, [r14 - {_FRAME + 8}]
        lock inc qword ptr [r12 + {Row.NESTED}]
        jmp @watch.pass
    watch.foreign:
        lock inc qword ptr [r12 + {Row.CALLS}]
        lock inc qword ptr [r12 + {Row.FOREIGN}]
    watch.unseen:                       ; nor is its end, so the code stays open
        call @open_unwatched
    watch.pass:
        {POP_ALL}
        {repaint}
        jmp r11
    """
