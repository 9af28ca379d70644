"""Emits stubs, which the library's own direct calls are led through, and doors, which pointers are led to."""

import hashlib
from collections.abc import Iterator

from zeroize_patches.specs import (
    Door,
    Jump,
    Mark,
    Route,
    Settings,
    Stub,
    ThroughSlot,
    ToCallerStack,
    ToFunction,
    ToSetjmp,
    ToStandIn,
)
from zeroize_patches.x86_64 import caller_stack, stand_ins
from zeroize_patches.x86_64.abi import FUNCTION_ALIGNMENT

from . import inner_frames
from .inner_frames import InnerFrame
from .marks import with_size


def stub_label(stub: Stub) -> str:
    return f"stub_{hashlib.sha256(repr(stub).encode()).hexdigest()[:16]}"


def door_label(target: int) -> str:
    return f"door_{target:x}"


def frames_of(mark: Mark | None, jump: Jump | None) -> Iterator[InnerFrame]:
    """The inner frames that `before_branch` may enter."""
    if mark and mark.copied is not None:
        yield InnerFrame(mark.copied, mark.forwards)
    if jump and jump.onward.copied is not None:
        yield InnerFrame(jump.onward.copied, jump.onward.forwards)
        yield InnerFrame(jump.onward.copied, jump.onward.forwards, jump.exit.clearing)


def _is_reserved(mark: Mark) -> str:
    return f"call @reserved\ncmp r11, {mark.reserve}"


def marking(mark: Mark, then: str, settings: Settings) -> str:
    """Goes on at the label `then`, with that much stack sure to be wiped."""
    if settings.distrusts_hints and mark.copied is not None:
        frame = InnerFrame(mark.copied, mark.forwards)
        lower = f"{with_size(f'{frame.label}.mark', mark.reserve)}\njae @{then}"
        return f"{lower}\n{inner_frames.enter(then, mark.reserve, frame)}"
    usual = f"{_is_reserved(mark)}\njge @{then}" if mark.may_clobber_r10_r11 else ""
    return f"{usual}\n{_lowering(mark, then)}"


def _lowering(mark: Mark, then: str) -> str:
    lower = f"{with_size('mark', mark.reserve)}\njae @{then}"
    if mark.copied is None:
        return f"{lower}\n{with_size('forget', mark.reserve)}\njmp @{then}"
    frame = InnerFrame(mark.copied, mark.forwards)
    if mark.may_clobber_r10_r11:
        return inner_frames.mark_or_enter(then, mark.reserve, frame)
    return f"{lower}\n{inner_frames.enter(then, mark.reserve, frame)}"


def before_branch(name: str, mark: Mark | None, jump: Jump | None, then: str, settings: Settings) -> str:
    """What runs before a call or a tail jump goes on at `then`. It is empty where there is nothing to do."""
    usual = marking(mark, then, settings) if mark else f"jmp @{then}"
    if jump is None:
        return usual if mark else ""
    exit, onward = jump
    # The caller has reserved nothing for this function, and so nothing for what it jumps to.
    from_inside = f"{with_size('sweep', exit.reserve)}\n{marking(onward, then, settings)}" if exit.sweeps else usual
    if onward.copied is None:  # what follows wipes at its own exits, or lies outside the file
        from_outside = f"{with_size('sweep_now', exit.reserve)}\n{marking(onward, then, settings)}"
    else:
        frame, reserve = InnerFrame(onward.copied, onward.forwards, exit.clearing), max(onward.reserve, exit.reserve)
        from_outside = with_size("unhide", exit.reserve) + inner_frames.enter(then, reserve, frame)
    if exit.clearing is None:
        return from_inside
    test = inner_frames.from_outside(settings, keeps_r11=True)
    return f"{test}\njae @{name}.outside\n{from_inside}\n{name}.outside:\n{from_outside}"


def stub(spec: Stub, trampoline: str | None, settings: Settings) -> str:
    """`trampoline` is the label that the stub's slot holds unless the function is interposed."""
    name, route, mark = stub_label(spec), spec.route, spec.mark
    onward, slot = _last_jump(route), "0"
    if isinstance(route, ThroughSlot) and route.target:
        slot = _slot(route)
    hand_over = inner_frames.before_jump(slot) if spec.hands_over else ""
    if isinstance(route, ThroughSlot) and trampoline:
        onward = f"lea r11, [rip + @{trampoline}]\ncmp r11, {slot}\nje @{route.target:#x}\n{hand_over}\n{onward}"
    elif hand_over:
        onward = hand_over + onward
    elif (direct := _direct_label(route)) and (mark or spec.jump):
        return f"{name}:\n{before_branch(name, mark, spec.jump, direct, settings)}"
    then = f"{name}.onward"
    if mark and mark.may_clobber_r10_r11 and not spec.jump and not settings.distrusts_hints:
        # The floor is usually low enough, so that case takes no branch.
        rare = f"{name}.lower:\n{_lowering(mark, then)}"
        return f"{name}:\n{_is_reserved(mark)}\njl @{name}.lower\n{then}:\n{onward}\n{rare}"
    return f"{name}:\n{before_branch(name, mark, spec.jump, then, settings)}\n{then}:\n{onward}"


def _slot(route: ThroughSlot) -> str:
    return f"qword ptr [rip + @{route.slot:#x}]"


def _direct_label(route: Route) -> str | None:
    """Where the route leads, if it is no more than a direct jump."""
    match route:
        case ToFunction(target):
            return hex(target)
        case ToStandIn(function):
            return stand_ins.label(function)
        case ToCallerStack() | ToSetjmp():
            return None
    return None if route.plt is None else hex(route.plt)


def _last_jump(route: Route) -> str:
    if isinstance(route, ToCallerStack):
        return caller_stack.to_import(route)
    if not isinstance(route, ThroughSlot):
        return f"jmp @{_direct_label(route)}"
    jump = f"jmp {_slot(route)}" if route.plt is None else f"jmp @{route.plt:#x}"
    return f"call @keep_callbacks\n{jump}" if isinstance(route, ToSetjmp) else jump


def door(spec: Door, settings: Settings) -> str:
    name, target = door_label(spec.target), hex(spec.target)
    prologue = f".align {FUNCTION_ALIGNMENT}\n{name}:\n{settings.branch_target}"
    inside = marking(spec.mark, target, settings) if spec.mark else f"jmp @{target}"
    if spec.forgets is None:
        return f"{prologue}\n{inside}"
    return f"""
        {prologue}
        {inner_frames.from_outside(settings, keeps_r11=True)}
        jae @{name}.outside
        {inside}
    {name}.outside:
        {with_size("forget", spec.forgets)}
        jmp @{target}
    """
