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
from zeroize_patches.x86_64.directives import scratch, usually

from . import callers, inner_frames, leaving, leftovers
from .inner_frames import InnerFrame
from .marks import look_at_floor, sweeping, with_size

# glibc's _IO_UNBUFFERED, in the first word of a FILE. Macros that old programs were built with read that word too.
_UNBUFFERED = 2


def stub_label(stub: Stub) -> str:
    return f"stub_{hashlib.sha256(repr(stub).encode()).hexdigest()[:16]}"


def door_label(target: int) -> str:
    return f"door_{target:x}"


def frames_of(mark: Mark | None, jump: Jump | None) -> Iterator[InnerFrame]:
    """The inner frames that `before_branch` may enter."""
    if mark and mark.copied is not None:
        yield InnerFrame.of(mark)
    if jump and jump.onward.copied is not None:
        yield InnerFrame.of(jump.onward)
        yield InnerFrame.of(jump.onward, jump.exit.clearing)


def _asking(mark: Mark) -> str:
    """Clears the carry flag if the running call will wipe that much."""
    if mark.may_clobber_r10_r11:
        return scratch("r11", f"mov r11d, {mark.reserve}\ncall @mark_quickly")
    return with_size("mark", mark.reserve)


def unbelieved(mark: Mark, then: str) -> str:
    """Follows a mark that has set the carry flag."""
    if mark.copied is None:
        return f"{with_size('owe_sweep', mark.reserve)}\njmp @{then}"
    if mark.may_clobber_r10_r11:
        return inner_frames.enter_short(then, InnerFrame.of(mark))
    return inner_frames.enter(then, mark.reserve, InnerFrame.of(mark))


def marking(mark: Mark, then: str) -> str:
    """Goes on at the label `then`, with that much stack sure to be wiped."""
    return f"{_asking(mark)}\n{usually('jae', then)}\n{unbelieved(mark, then)}"


def before_branch(name: str, mark: Mark | None, jump: Jump | None, then: str, settings: Settings) -> str:
    """What runs before a call or a tail jump goes on at `then`. It is empty where there is nothing to do."""
    usual = marking(mark, then) if mark else f"jmp @{then}"
    if jump is None:
        return usual if mark else ""
    exit, onward, stays_frameless = jump
    # The caller has reserved nothing for this function, and so nothing for what it jumps to.
    from_inside = f"{sweeping(name, exit.reserve, exit.is_marked)}\n{marking(onward, then)}" if exit.sweeps else usual
    from_outside = with_size("count_out", exit.reserve) if exit.counts_out and not stays_frameless else ""
    if onward.copied is None:  # what follows wipes at its own exits, or lies outside the file
        from_outside += f"\n{with_size('sweep_now', exit.reserve)}\n{marking(onward, then)}"
    else:
        frame, reserve = InnerFrame.of(onward, exit.clearing), max(onward.reserve, exit.reserve)
        from_outside += inner_frames.enter(then, reserve, frame)
    if exit.clearing is None:
        return from_inside
    test = callers.from_outside(settings, keeps_r11=True)
    return f"{test}\njae @{name}.outside\n{from_inside}\n{name}.outside:\n{from_outside}"


def stub(spec: Stub, expected: str | None, settings: Settings) -> str:
    """While the stub's slot holds the label `expected`, it goes straight to the function."""
    name = stub_label(spec)
    deeper = spec.for_unbuffered
    look = f"test byte ptr [rdi], {_UNBUFFERED}\njne @{stub_label(deeper)}" if deeper else ""
    body = leaving.before_mark(name, spec.leaving, _stub_body(name, spec, expected, settings))
    return f"{name}:\n{look}\n{leftovers.clearing(spec.clears, settings)}\n{body}"


def _stub_body(name: str, spec: Stub, expected: str | None, settings: Settings) -> str:
    route, mark, ending = spec.route, spec.mark, leaving.after_mark(spec.leaving)
    onward, slot = _last_jump(route), "0"
    if isinstance(route, ThroughSlot) and route.target:
        slot = _slot(route)
    hand_over = inner_frames.before_jump(slot) if spec.hands_over else ""
    if isinstance(route, ThroughSlot) and expected:
        test = f"lea r11, [rip + @{expected}]\ncmp r11, {slot}"
        onward = f"{test}\n{usually('je', hex(route.target))}\n{hand_over}\n{onward}"
    elif hand_over or ending:
        onward = f"{ending}\n{hand_over}{onward}"
    elif (direct := _direct_label(route)) and spec.jump:
        return before_branch(name, mark, spec.jump, direct, settings)
    then = f"{name}.onward"
    if mark and not spec.jump:  # the floor is usually low enough, so that case takes no branch
        quickly, slowly = _asking(mark), ""
        if mark.may_clobber_r10_r11:
            quickly, slowly = look_at_floor(mark.reserve, settings), f"call @mark_slowly\njae @{then}"
        return f"{quickly}\njb @{name}.rare\n{then}:\n{onward}\n{name}.rare:\n{slowly}\n{unbelieved(mark, then)}"
    return f"{before_branch(name, mark, spec.jump, then, settings)}\n{then}:\n{onward}"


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
    return f"{prologue}\n{marking(spec.mark, target) if spec.mark else f'jmp @{target}'}"
