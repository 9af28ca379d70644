"""Runs an isolated call's callback, or an import that may wait, on the stack that the isolated call came from.

There it has the caller's signal mask, and run-times that check or copy their stack find it where they expect it. The
key stays open: the callback may be given pointers to the library's frames, and an unwinder must read them.
"""

import errno
import re
from collections.abc import Iterable, Mapping

from zeroize_patches.specs import CallbackSite, CallerStackCall, Moved, Settings
from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT
from zeroize_patches.x86_64.caller_stack import FILE_START, label, operand, returning_to
from zeroize_patches.x86_64.domains import (
    AGE,
    AWAY,
    BLOCKS_SIGNALS,
    CALLER,
    HASH,
    IS_SHRUNK,
    KEEPS_CALLBACKS,
    KEY_BITS,
    MASK_AT,
    OUTER_FRAME,
    OWN_THREAD,
    SAVED_AT,
    SUSPENDED,
    THREAD,
    TICKET,
    domain,
    open_key,
)
from zeroize_patches.x86_64.processor import AVX
from zeroize_patches.x86_64.relocation import relocated
from zeroize_patches.x86_64.system import die, saving
from zeroize_patches.x86_64.wiping import before_callbacks, leaving, leftovers
from zeroize_patches.x86_64.wiping.frames import FRAME
from zeroize_patches.x86_64.wiping.inner_frames import copy_area, copy_arguments

from .private_stacks import SWITCHED, erase

_SAVED = ("rbx", "r12", "r13", "r14", "r15")
_HOME_SPACE = 64  # a function of the Microsoft convention may write to the 32 bytes above its return address
_LONGEST_CHAIN = 32
_UNWINDER = 2560  # what it uses beyond the margin for signals, which a sweep wipes anyway
_CALL = ".bytes 3e41ffd6 ; notrack call r14"
# push rcx; mov ecx, 0; rdsspq rcx; jrcxz past; mov ecx, 1; incsspq rcx; past: pop rcx. None changes the flags.
_POP_SHADOW_STACK = ".bytes 51b900000000f3480f1ec9e30ab901000000f3480faee959"
_MOVES_RSP = re.compile(r"(push|pop|leave)|\w+ [re]sp,")


def symbol(routine: str) -> str | None:
    """gdb ends a backtrace where the caller's frame lies below its callee's, unless the function has this name."""
    return "__morestack" if routine.startswith("way_out_") else None


def site_label(site: CallbackSite) -> str:
    return f"callback_{site.start:x}"


def site(spec: CallbackSite) -> str:
    """Called from the last bytes of the site, so that the library's own return address is on the stack."""
    name, lines = site_label(spec), [*spec.instructions[:-1]]
    prologue = f"{name}:\nlea rsp, [rsp + 8]\n.cfa rsp, 0"
    body, taken = [], []
    for moved in lines:
        if moved.mnemonic.startswith("j"):
            body.append(f"{moved.mnemonic} @{name}.from{moved.address:x}")
            taken.append(f"{name}.from{moved.address:x}:\n{_POP_SHADOW_STACK}\njmp @{moved.operands}")
        else:
            body.append(relocated(moved))
    back = "lea rsp, [rsp - 8]\n.cfa rsp, 8"
    if any(map(_moves_rsp, lines)):
        prologue += "\n.outermost"
        back = returning_to(spec.end)
    elif not taken and not any("sp" in moved.operands for moved in spec.instructions):
        prologue, back = f"{name}:", ""
    if spec.call:
        onward = label(spec.call)
    elif spec.leaving:
        onward = leaving.pointer_label(spec.leaving)
    else:
        assert spec.before is not None
        onward = before_callbacks.call_label(spec.before)
    ending = [f"mov r11, {operand(spec.instructions[-1])}", back, f"jmp @{onward}"]
    rest = [".outermost", *taken, ".cfa rsp, 8\n.saved rip, -8"] if back else []
    return "\n".join([prologue, *body, *ending, *rest])


def _moves_rsp(moved: Moved) -> bool:
    return bool(_MOVES_RSP.match(f"{moved.mnemonic} {moved.operands}"))


def helpers(kept: Mapping[str, str | None]) -> str:
    """`kept` are the imports that stay on the private stack when a pointer leads to them, each with its stand-in."""
    return _sort_target(kept) + _step_out_and_back() + _CLEAR_VECTORS + _KEEP_CALLBACKS


def _sort_target(kept: Mapping[str, str | None]) -> str:
    push, pop = saving("rax")
    compare = "\n".join(f"cmp r11, qword ptr [rip + @slot.{name}]\nje @is_ours.{name}" for name in kept)
    loads = {name: f"lea r11, [rip + @{stand_in}]" if stand_in else "" for name, stand_in in kept.items()}
    found = "\n".join(f"is_ours.{name}:\n{load}\nstc\nret" for name, load in loads.items())
    return f"""
    .align 16
    .routine is_ours                    ; CF if the function in r11, which it may replace, is to run where we are
        .clobbers r11
        {push}
        lea rax, [rip + @{FILE_START}]
        cmp r11, rax
        jb @is_ours.other
        lea rax, [rip + @image_end]
        cmp r11, rax
        {pop}
        jae @is_ours.import
        ret
        .cfa rsp, 16
    is_ours.other:
        {pop}
    is_ours.import:
        {compare}
        clc
        ret
        {found}
    """


def _step_out_and_back() -> str:
    push, pop = saving("rax", "rcx", "rdx", "r15")
    return f"""
    .routine step_out                   ; of the stack in rbx, whose rsp is in r13. Gives a ticket in r12.
        .clobbers r11, r12
        {push}
        {domain("r15")}
        movzx r12d, word ptr [r15 + {AGE}]
        mov word ptr [rbx + {TICKET}], r12w
        {OWN_THREAD}
        mov qword ptr [rbx + {THREAD}], rax
        {HASH}
        lock inc dword ptr [r15 + rax*4 + {AWAY}]
        mov qword ptr [rbx + {SUSPENDED}], r13
        {pop}
        cmp byte ptr [rbx + {BLOCKS_SIGNALS}], 0
        lea r11, [r15 + {OUTER_FRAME - MASK_AT}]
        jne @restore_signals
        ret

    .routine step_back                  ; perhaps on another thread
        .clobbers r11
        {push}
        {domain("r15")}
    step_back.claim:
        cmp r12w, word ptr [rbx + {TICKET}]
        jne @stack_was_taken
        mov rax, r13
        xor ecx, ecx
        lock cmpxchg qword ptr [rbx + {SUSPENDED}], rcx
        je @step_back.claimed
        test rax, rax
        je @stack_was_taken
        call @yield_processor
        jmp @step_back.claim
    step_back.claimed:
        mov rax, qword ptr [rbx + {THREAD}]
        call @end_absence
        {OWN_THREAD}
        mov qword ptr [rbx + {THREAD}], rax
        cmp byte ptr [rbx + {IS_SHRUNK}], 0
        je @step_back.whole
        call @grow_again
    step_back.whole:
        cmp dword ptr [r15 + {KEY_BITS}], 0
        je @step_back.open
        {open_key(f"dword ptr [r15 + {KEY_BITS}]")}
    step_back.open:
        {pop}
        cmp byte ptr [rbx + {BLOCKS_SIGNALS}], 0
        lea r11, [r15 + {OUTER_FRAME - MASK_AT}]
        jne @block_signals
        ret
    {die("stack_was_taken", "a callback has returned to an isolated call that had ended or seemed abandoned")}
    """


_LOW_VECTORS = "\n".join(f"xorps xmm{n}, xmm{n}" for n in range(8))
_CLEAR_VECTORS = f"""
    .routine clear_vectors              ; a signal that interrupts a waiting import finds nothing in them
        .clobbers nothing
        cmp dword ptr [rip + @level], {AVX}
        jb @clear_vectors.low
        vzeroupper
    clear_vectors.low:
        {_LOW_VECTORS}
        jmp @clear_spare
"""
_KEEP_CALLBACKS = f"""
    .routine keep_callbacks             ; after a setjmp, any callback may jump straight back to this stack
        .clobbers r11
        call @find_own_stack
        je @keep_callbacks.done
        mov byte ptr [r11 + {KEEPS_CALLBACKS}], 1
    keep_callbacks.done:
        ret
"""


def caller_stack_routines(calls: Iterable[CallerStackCall], settings: Settings, resume: str) -> str:
    """They come last, past `image_end`: a callback that ends by jumping to an entry point is a caller from outside."""
    routines = "".join(_caller_stack_routine(call, settings, resume) for call in sorted(calls))
    return f"{_personality(settings)}\nimage_end:\n.data cc\n{routines}\ncaller_stack_routines_end:\n.data cc"


def _personality(settings: Settings) -> str:
    """The unwinder is about to read the private stack, perhaps on a thread that a fibre has since moved to."""
    return f"""
    .routine opening_personality
        {settings.branch_target}
        {domain("r11")}
        cmp dword ptr [r11 + {KEY_BITS}], 0
        je @personality
        mov r9, rcx
        mov r10, rdx
        {open_key(f"dword ptr [r11 + {KEY_BITS}]")}
        mov rcx, r9
        mov rdx, r10
        jmp @personality
    """


def _attempt(name: str, function: str, done: str) -> str:
    return f"""
        cmp qword ptr [rip + @slot.{function}], 0
        je @{name}.wait
        push rdi
        call qword ptr [rip + @slot.{function}]
        pop rdi
        cmp eax, {errno.EBUSY}
        je @{name}.wait
        {done}
    {name}.wait:
    """


def _caller_stack_routine(call: CallerStackCall, settings: Settings, resume: str) -> str:
    """Takes the function in r11. Every argument register reaches it, and every result comes back."""
    name, area = label(call), copy_area(call.stack_bytes) + _HOME_SPACE
    push = "\n".join(f"push {register}\n.saved {register}, {-24 - 8 * n}" for n, register in enumerate(_SAVED))
    pop = "\n".join([*(f"pop {each}\n.same {each}" for each in reversed(_SAVED)), "pop rbp\n.cfa rsp, 8\n.same rbp"])
    rules = "\n".join([FRAME, *(f".saved {register}, {-24 - 8 * n}" for n, register in enumerate(_SAVED))])

    def back(depth: int) -> str:
        sweep = f"push {depth + area + ARGUMENT_ALIGNMENT}\ncall @sweep_now"
        return f"mov rsp, r15\ncall @step_back\n{sweep}\n{erase(9)}\nmov rsp, r13\n{pop}"

    sort = f"call @is_ours\njb @{name}.jump"
    done = f"{pop}\nret\n{rules}"
    # The library and a callback may jump to each other for ever, so a long chain of that stays on one private stack.
    is_chained = f"""
        mov r11, r15
        mov r13d, {_LONGEST_CHAIN}
    {name}.link:
        lea r12, [rip + @image_end]
        cmp r12, qword ptr [r11 + 8]
        jae @{name}.leave
        lea r12, [rip + @caller_stack_routines_end]
        cmp r12, qword ptr [r11 + 8]
        jbe @{name}.leave
        mov r11, qword ptr [r11 - {SAVED_AT["r15"]}] ; as the previous such routine left it
        add r11, {OUTER_FRAME}
        dec r13d
        jne @{name}.link
        jmp @{name}.stay
    """
    return f"""
    .routine {name}
        .clobbers caller_saved
        .personality opening_personality
        {sort if call.kind in ("call", "jump") else ""}
        push rbp
        .cfa rsp, 16
        mov rbp, rsp
        {FRAME}
        {push}
        mov r14, r11
        call @find_own_stack
        je @{name}.stay
        mov rbx, r11
        cmp byte ptr [rbx + {KEEPS_CALLBACKS}], 0
        jne @{name}.stay
        mov r15, qword ptr [rbx + {CALLER}]
        {is_chained if call.kind == "jump" else ""}
    {name}.leave:
        {_attempt(name, call.attempt, done) if call.attempt else ""}
        {"call @clear_vectors" if call.kind == "wait" else ""}
        movzx eax, al                   ; at most a count of vector arguments
        xor r12d, r12d
        mov r13, rsp
        sub r15, {OUTER_FRAME}
        mov rsp, r15
        {SWITCHED}
        sub rsp, {area}
        and rsp, {-ARGUMENT_ALIGNMENT}
        {copy_arguments(f"{name}.copy", call.stack_bytes, ("rbp", 16), ("rsp", 0))}
        call @step_out
        {erase(8)}
        {_CALL}
    {name}.back:
        {back(call.allowance)}
        ret
        {rules}
    {name}.stay:
        mov r11, r14
        {pop}
    {name}.jump:
        {leftovers.JUMP_TO_R11}
        {rules}
        .landing {name}.back
        {settings.branch_target}
        {back(call.allowance + _UNWINDER)}
        {resume}
    """
