"""The code that stands in for an entry point under audit: it paints the stack, makes the call, and has a look.

It works on a stack of its own, so that neither its frames nor a signal that interrupts it land on the painted one.
The callee runs on the caller's own frame, and so nothing need be known about its arguments.
"""

from collections.abc import Sequence

from zeroize_patches.x86_64 import cells
from zeroize_patches.x86_64.assembler import Assembly
from zeroize_patches.x86_64.wiping.inner_frames import HAND_OVER_PADDING

from . import compare, guard, process, snapshot, under_paint
from .layout import BLOCK, PAINT, SPARE_PROBES, Row, Tally, Thread
from .snapshot import COPY, FILL, POP_ALL, PUSH_ALL, PUSHED

AT_LOAD, SEE_THROUGH, WATCH = "at_load", "see_through", "watch"
# A slot is a cell that holds what a watched call needs to return.
TOP, RETURN_ADDRESS, SAVED_RBX, RECORD = 0, 8, 16, 24
_FRAME = 8 * len(PUSHED)
_RBX, _R11 = (8 * PUSHED.index(register) for register in ("rbx", "r11"))
_JUMP_BYTES = 5
_WAY_END = 45  # from the start of a probe to the end of its jump to the function
_SIGALTSTACK, _STACK_T_BYTES, _STACK_T_FLAGS, _ON_STACK = 131, 24, 8, 1
# The most that the probe puts on the caller's stack, below the return address.
_FOOTPRINT = _FRAME + 8 + _STACK_T_BYTES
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
) -> Assembly:
    """Each target is counted in the row of its index. `AT_LOAD` can replace the library's `initialiser`.

    The guard's routines are still to be added.
    `saved_bytes` is zero, or else the largest window, and each probe then puts back the stack that it painted.
    With a `boundary_test`, each target is a trampoline's call to that routine, and its probe replaces that call.
    """
    assembly, probe = Assembly(), _probe if boundary_test is None else _probe_in_trampoline
    for source in (
        _watch(puts_back=saved_bytes > 0),
        _is_own_stack(),
        process.attach(tally_path, tally_size(len(targets))),
        process.find_thread(saved_bytes),
        under_paint.routines(8 + _FOOTPRINT),
        snapshot.routines(),
        compare.routines(),
        cells.allocate(),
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
    save, put_back = ("call @save_stack", "call @put_back_stack") if puts_back else ("", "")
    repaint = "\n".join(f"mov dword ptr [rsp - {at}], {compare.PAINTED_WORD}" for at in range(4, _FOOTPRINT + 4, 4))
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
        lea r14, [rsp + {_FRAME + 8}]   ; the caller's rsp
        call @is_own_stack
        jne @watch.foreign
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
        call @allocate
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


def _is_own_stack() -> str:
    """Sets ZF if all that lies between r14 and the end of the thread's stack is dead."""
    return f"""
    .routine is_own_stack
        .outermost
        cmp r14, qword ptr [r13 + {Thread.HIGH}]
        ja @is_own_stack.done
        cmp rsp, qword ptr [r13 + {Thread.LOW}]
        jb @is_own_stack.done
        xor edi, edi                    ; a signal stack, or a fibre's, may be an array in a frame of this one
        lea rsi, [rsp - {_STACK_T_BYTES}]
        mov eax, {_SIGALTSTACK}
        syscall
        test byte ptr [rsi + {_STACK_T_FLAGS}], {_ON_STACK}
        jne @is_own_stack.done
        mov rax, qword ptr [rip + @fibre_mark]
        test rax, rax
        je @is_own_stack.done
        lea rdi, [r14 - 8]
        mov rcx, qword ptr [r13 + {Thread.HIGH}]
        sub rcx, rdi
        shr rcx, 3
        repne scasq rax, qword ptr [rdi]
        sete al
        test al, al
    is_own_stack.done:
        ret
    """
