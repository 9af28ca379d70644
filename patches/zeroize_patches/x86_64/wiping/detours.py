"""Emits detours: copies of the library's instructions, with the mark, sweep or wipe that must run beside them."""

import re
from collections.abc import Mapping

from zeroize_patches.specs import (
    AfterCall,
    CallerStackCall,
    Detour,
    DetourStep,
    Exit,
    FrameLayout,
    Moved,
    PointerJump,
    RspWrite,
    Settings,
)
from zeroize_patches.x86_64 import caller_stack
from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.relocation import relocated

from . import before_callbacks, callers, inner_frames
from .frames import FRAME
from .marks import look_at_floor, sweeping, with_size
from .registers import finish_label, trim_integers
from .stubs import before_branch
from .trampolines import frameless_length

_AT_ENTRY = FrameLayout("rsp", 8, ())
_LOWERING = re.compile(r"sub rsp, (0x[0-9a-f]+|\d+)|lea rsp, \[rsp - (0x[0-9a-f]+|\d+)\]")


def detour_label(detour: Detour) -> str:
    return f"detour_{detour.start:x}"


def moved_label(step: Moved) -> str:
    return f"moved_{step.address:x}"


def detour(spec: Detour, settings: Settings, has_bare_targets: bool, first: Mapping[int, str]) -> str:
    """A detour starts and ends with the unwind rules of a function's entry, so that detours can share a record.

    `first` has what runs before the instructions at some addresses.
    """
    lines = [f"{detour_label(spec)}:"]
    layout: FrameLayout | None = _AT_ENTRY
    for step in spec.instructions:
        name, here = moved_label(step), _layout_at(step)
        lines += [_describe(layout, here), f"{name}:", first.get(step.address, "")]
        layout = here
        if step.after_call:
            lines.append(_after_call(name, step, step.after_call))
        match step.action:
            case RspWrite() as write:
                lines += _unless_covered(name, step, write, settings), _rsp_write(name, step, write)
            case Exit() as exit:
                lines.append(_return(name, exit, settings))
            case PointerJump() as jump:
                lines.append(_pointer_jump(name, step, jump, settings, has_bare_targets))
            case CallerStackCall() as call:
                lines.append(_pointer_call(name, step, call))
            case None:
                lines.append(_copy(step))
    if spec.instructions[-1].mnemonic.split()[-1] not in ("jmp", "ret"):
        lines += [_describe(layout, spec.layout_after), f"jmp @{spec.end:#x}"]
        layout = spec.layout_after
    return "\n".join([*lines, _describe(layout, _AT_ENTRY)])


def _layout_at(step: DetourStep) -> FrameLayout | None:
    """At an exit the saved registers are back, though the library's rules may still point at their old places."""
    if isinstance(step.action, Exit):
        return _AT_ENTRY
    if isinstance(step.action, PointerJump):
        return _AT_ENTRY if step.layout and step.layout[:2] == _AT_ENTRY[:2] else None
    return step.layout


def _describe(old: FrameLayout | None, new: FrameLayout | None) -> str:
    if new is None:
        return "\n".join([*(f".same {register}" for register, _ in (old.saved if old else ())), ".outermost"])
    before, after = dict(old.saved if old else ()), dict(new.saved)
    lines = [] if old else [".saved rip, -8"]
    lines += [f".same {register}" for register in before if register not in after]
    lines += [f".saved {register}, {at}" for register, at in new.saved if before.get(register) != at]
    return "\n".join(lines if old and old[:2] == new[:2] else [*lines, f".cfa {new.base}, {new.offset}"])


def _pushed(step: DetourStep, size: int) -> str:
    """The unwind rule once the detour has put that much on the stack."""
    layout = _layout_at(step)
    return f".cfa rsp, {layout.offset + size}" if layout and layout.base == "rsp" else ""


def _copy(step: DetourStep) -> str:
    copy = relocated(step)
    is_retpoline = isinstance(step.action, PointerJump) and copy.startswith("call")
    return f"{moved_label(step)}.copy:\n{copy}" + ("\nint3" if is_retpoline else "")


def _after_call(name: str, step: DetourStep, action: AfterCall) -> str:
    """Other paths may join here. The return address, still in the red zone, shows that the call was made."""
    return f"""
        cmp byte ptr [rip + @must_sweep], 0
        je @{name}.joined
        cmp byte ptr [rip + @tripwire_enabled], 1  ; Valgrind objects to reading it
        jne @{name}.sweep
        mov qword ptr [rsp - 16], r11
        lea r11, [rip + @{step.address:#x}.exact]
        cmp r11, qword ptr [rsp - 8]
        mov r11, qword ptr [rsp - 16]
        jne @{name}.joined
    {name}.sweep:
        push {action.reserve}
        {_pushed(step, 8)}
        call @sweep
        {_pushed(step, 0)}
    {name}.joined:
    """


def _return(name: str, action: Exit, settings: Settings) -> str:
    inside = f"{sweeping(name, action.reserve, action.is_marked) if action.sweeps else ''}\n{name}.copy:\nret"
    if action.clearing is None:
        return inside
    return f"""
        {callers.from_outside(settings, keeps_r11=True)}
        jae @{name}.outside
        {inside}
    {name}.outside:
        {trim_integers(action.clearing.results, settings)}
        {with_size("count_out", action.reserve) if action.counts_out else ""}
        mov ecx, {frameless_length(action.reserve)}
        push rbp
        .cfa rsp, 16
        mov rbp, rsp
        {FRAME}
        jmp @{finish_label(action.clearing)}
        .cfa rsp, 8
        .same rbp
    """


def _pointer_jump(name: str, step: DetourStep, action: PointerJump, settings: Settings, has_bare_targets: bool) -> str:
    target = _from_below(action.target, RED_ZONE)
    hand_over = before_callbacks.before_jump(name, action.before, target) + inner_frames.before_jump(target)
    if action.caller_stack_call:
        hand_over += _if_between(
            f"{name}.out", action.target, caller_stack.FILE_START, "image_end", f"jmp @{name}.copy"
        )
        hand_over += caller_stack.leaving(action.target, action.caller_stack_call)
    # In a partial boundary pointers lead to the functions themselves, so any may read arguments.
    if action.jump is None and not settings.is_partial:
        if has_bare_targets:
            return f"{hand_over}\n{_copy(step)}"
        # What `hand_over` would look at first, without the call.
        if "[" not in action.target:
            test = inner_frames.unless_plain(action.target, f"{name}.leaves")
            return f"{test}\n{_copy(step)}\n{name}.leaves:\n{hand_over}\njmp @{name}.copy"
        stays = _if_between(name, action.target, "image_start", "reading_arguments", _copy(step))
        return f"{stays}\n{hand_over}\njmp @{name}.copy"
    own = {name: action.function} | {f"{name}.cold_{start:x}": (start - 1, end) for start, end in action.cold_parts}
    stays = "".join(
        _if_between(label, action.target, f"{low:#x}.exact", f"{high:#x}.exact", f"jmp @{name}.copy")
        for label, (low, high) in own.items()
    )
    return f"""
        {stays}
        {before_branch(name, None, action.jump, f"{name}.onward", settings)}
    {name}.onward:
        {hand_over}
        {_copy(step)}
    """


def _pointer_call(name: str, step: DetourStep, call: CallerStackCall) -> str:
    """Pushes the library's own return address. A shadow stack would not accept that, so under one the copy runs."""
    return f"""
        push rax
        {_pushed(step, 8)}
        xor eax, eax
        {inner_frames.READ_SHADOW_POINTER}
        test rax, rax
        pop rax
        {_pushed(step, 0)}
        jne @{name}.copy
        mov r11, {caller_stack.operand(step)}
        {caller_stack.returning_to(step.end)}
        {_pushed(step, 8)}
        jmp @{caller_stack.label(call)}
        {_pushed(step, 0)}
        {_copy(step)}
    """


def _if_between(name: str, operand: str, low: str, high: str, then: str) -> str:
    """`then` ends in a jump. It runs if the operand lies strictly between two labels. The red zone is kept."""
    spare, target = _spare_register(operand), _from_below(operand, RED_ZONE + 8)
    back = f"pop {spare}\n.cfa rsp, {RED_ZONE + 8}\nlea rsp, [rsp + {RED_ZONE}]\n.cfa rsp, 8"
    return f"""
        lea rsp, [rsp - {RED_ZONE}]
        .cfa rsp, {RED_ZONE + 8}
        push {spare}
        .cfa rsp, {RED_ZONE + 16}
        lea {spare}, [rip + @{low}]
        cmp {spare}, {target}
        jae @{name}.leaves
        lea {spare}, [rip + @{high}]
        cmp {spare}, {target}
        jbe @{name}.leaves
        {back}
        {then}
    {name}.leaves:
        .cfa rsp, {RED_ZONE + 16}
        {back}
    """


def _from_below(operand: str, distance: int) -> str:
    """The same operand once rsp is that much lower."""
    if found := re.fullmatch(r"(.*\[rsp[^\]]*?)(?: \+ (0x\w+|\d+))?\]", operand):
        return f"{found[1]} + {int(found[2] or '0', 0) + distance}]"
    return operand


def _spare_register(operands: str) -> str:
    return next(name for name in ("rcx", "rdx", "rsi") if name[1:] not in operands)


def _unless_covered(name: str, step: DetourStep, action: RspWrite, settings: Settings) -> str:
    """A loop may lower rsp a little in each round, as hand-written SHA-2 does. It then need not call `move_rsp`."""
    found = _LOWERING.fullmatch(f"{step.mnemonic} {step.operands}")
    if not found or action.keeps_flags or int(found[1] or found[2], 0) > RED_ZONE:
        return ""
    return f"""
        lea rsp, [rsp - {RED_ZONE}]
        {_pushed(step, RED_ZONE)}
        push r10
        {_pushed(step, RED_ZONE + 8)}
        push r11
        {_pushed(step, RED_ZONE + 16)}
        {look_at_floor(action.reserve, settings)}
        pop r11
        {_pushed(step, RED_ZONE + 8)}
        pop r10
        {_pushed(step, RED_ZONE)}
        lea rsp, [rsp + {RED_ZONE}]
        {_pushed(step, 0)}
        jae @{name}.copy
    """


def _rsp_write(name: str, step: DetourStep, action: RspWrite) -> str:
    """Runs the instruction on a copy of rsp first, which leaves no moment at which rsp is below the floor."""
    copy = _spare_register(step.operands)
    mnemonic, operands = step.mnemonic, re.sub(r"\brsp\b", copy, step.operands)
    rest = ""  # of the instruction, where `move_rsp` has set rsp in its place
    if mnemonic == "leave":
        mnemonic, operands, rest = "mov", f"{copy}, rbp", "pop rbp"
    preview, undo = f"{mnemonic} {operands}", ""
    if mnemonic == "xchg":  # the other register is set now, and set back if the instruction itself is to run
        other = step.operands.replace("rsp", "").strip(", ")
        preview, undo = f"xchg {copy}, {other}", f"mov {other}, {copy}"
    save, restore = ("pushfq", "popfq") if action.keeps_flags else (f"push {copy}", "lea rsp, [rsp + 8]")
    back = f"""
        {_pushed(step, RED_ZONE + 16)}
        pop {copy}
        {_pushed(step, RED_ZONE + 8)}
        {restore}
        {_pushed(step, RED_ZONE)}
        lea rsp, [rsp + {RED_ZONE}]
        {_pushed(step, 0)}
    """
    layout = _layout_at(step)
    unless_owed = f"cmp byte ptr [rip + @must_sweep], 0\nje @{name}.copy"
    return f"""
        {unless_owed if action.is_release and not action.keeps_flags else ""}
        lea rsp, [rsp - {RED_ZONE}]
        {_pushed(step, RED_ZONE)}
        {save}
        {_pushed(step, RED_ZONE + 8)}
        push {copy}
        {_pushed(step, RED_ZONE + 16)}
        lea {copy}, [rsp + {RED_ZONE + 16}]
        {preview}
        push {copy}
        {_pushed(step, RED_ZONE + 24)}
        push {action.reserve}
        {_pushed(step, RED_ZONE + 32)}
        call @move_rsp
        {_describe(layout, None)}
        jae @{name}.itself
        {back}
        {rest}
        jmp @{name}.done
    {name}.itself:
        {_describe(None, layout)}
        {_pushed(step, RED_ZONE + 16)}
        {undo}
        {back}
        {_copy(step)}
    {name}.done:
    """
