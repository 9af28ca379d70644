"""What runs where a pointer turns out to lead outside the file and its group.

Code there may save the registers, wait, or never come back. So leftovers are cleared, and the dead stack is wiped.
"""

import hashlib
from collections.abc import Sequence

from zeroize_patches.specs import Additions, BeforeCallback, Mark, Settings
from zeroize_patches.x86_64.system import saving

from . import callers, inner_frames, leaving, leftovers, stubs
from .leftovers import JUMP_TO_R11


def _label(spec: BeforeCallback) -> str:
    return f"before_callback_{hashlib.sha256(repr((spec.clears, spec.wipes)).encode()).hexdigest()[:8]}"


def call_label(spec: BeforeCallback) -> str:
    """Goes on to the function in r11."""
    return f"{_label(spec)}_and_on_{spec.allowance}"


def before_jump(name: str, spec: BeforeCallback | None, target_below_red_zone: str) -> str:
    """A jump that stays in the file may stay in its function too, so until then it keeps r11 and the red zone."""
    if spec is None:
        return ""
    return f"""
        {inner_frames.before_jump(target_below_red_zone, "take_if_outside")}
        jb @{name}.inside
        call @{_label(spec)}
    {name}.inside:
    """


def routines(additions: Additions) -> str:
    """A large file has about a hundred kinds of site, so those of a kind are short, and share a name and a record."""
    settings, specs = additions.settings, sorted(additions.before_callbacks)
    at_calls = sorted({site.before for site in additions.callback_sites if site.before})
    lines = [".routine before_callbacks", *(_at_call(spec, settings) for spec in at_calls)] if specs else []
    lines += [_outside(label, spec, settings) for label, spec in {_label(spec): spec for spec in specs}.items()]
    lines += [_go_on(allowance) for allowance in sorted({0, *(spec.allowance for spec in at_calls)}) if at_calls]
    lines += [_is_member(settings)] if at_calls and settings.group else []
    lines += [_take_if_outside(settings)] if any(jump.before for jump in additions.pointer_jumps) else []
    lines += [_wipe(additions.quick_imports)] if any(spec.wipes for spec in specs) else []
    return "\n".join(lines)


def _at_call(spec: BeforeCallback, settings: Settings) -> str:
    name = call_label(spec)
    return f"""
    {name}:
        push rax
        .cfa rsp, 16
        {callers.in_this_file("rax", "r11")}
        pop rax
        .cfa rsp, 8
        jae @{name}.other
        {JUMP_TO_R11}
    {name}.other:
        {"call @is_target_a_member" if settings.group else ""}
        {"jb @to_callback_0" if settings.group else ""}
        call @{_label(spec)}
        jmp @to_callback_{spec.allowance}
    """


def _go_on(allowance: int) -> str:
    then = stubs.marking(Mark(allowance, None), "to_callback_0") if allowance else JUMP_TO_R11
    return f".routine to_callback_{allowance}\n{then}"


def _is_member(settings: Settings) -> str:
    push, pop = saving("rax")
    return f"""
    .routine is_target_a_member         ; sets the carry flag if r11 leads to one
        .clobbers nothing
        {push}
        {callers.if_member("rax", "r11", "is_target_a_member.done", settings)}
    is_target_a_member.done:
        {pop}
        ret
    """


def _take_if_outside(settings: Settings) -> str:
    target = "qword ptr [rsp + 16]"
    return f"""
    .routine take_if_outside            ; gives the pushed address in r11, or else sets the carry flag
        .clobbers r11
        push rax
        .cfa rsp, 16
        {callers.in_this_file("rax", target)}
        jb @take_if_outside.done
        {callers.if_member("rax", target, "take_if_outside.done", settings)}
        mov r11, {target}
    take_if_outside.done:
        pop rax
        .cfa rsp, 8
        ret 8
    """


def _outside(name: str, spec: BeforeCallback, settings: Settings) -> str:
    then = "wipe_for_callback" if spec.wipes else "clear_rare"
    return f"{name}:\n{leftovers.clearing(spec.clears, settings)}\njmp @{then}"


def _wipe(quick_imports: Sequence[str]) -> str:
    quick = "\n".join(f"cmp r11, qword ptr [rip + @slot.{name}]\nje @wipe_for_callback.none" for name in quick_imports)
    return f"""
    .routine wipe_for_callback
        call @clear_rare
        {quick}
        jmp @{leaving.wipe_label()}
    wipe_for_callback.none:
        ret
    """
