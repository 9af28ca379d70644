"""Wipes before the library waits, or leaves by another way than a return.

No hint is believed here. runtime/leaving walks the running call's own frames, and each of those tells its floor.
"""

from zeroize_patches.specs import RUN_DESCRIPTORS, Additions, Leaving, Settings, WaitTest
from zeroize_patches.x86_64.abi import ARGUMENTS, PAGE
from zeroize_patches.x86_64.memory import HAS_COROUTINES_AT
from zeroize_patches.x86_64.processor import AVX
from zeroize_patches.x86_64.system import saving

from . import frames, tripwire
from .hints import GRANULE, index, table
from .leftovers import JUMP_TO_R11
from .marks import raise_words
from .registers import clear_x87

# What the wipe itself takes below the library's rsp. runtime/leaving/open_call.c counts on 640 below its argument.
OWN_STACK = 744
_PLAIN = "stack_of_call"
_KEPT = (*ARGUMENTS, "rax", "r10", "r11")
_BELOW_SAVED = 4  # words that `erase` and its caller push
MOST_DESCRIPTORS, NONBLOCKING_SOCKET = 1 << 18, 2  # as in runtime/process/offsets.h
# Each jumps to `{waits}` if the call may wait. They read the FILE and the locks of glibc and of musl.
_IF_IT_WAITS: dict[WaitTest, str] = {
    "empty": "mov rax, qword ptr [rdi + 8]\ncmp rax, qword ptr [rdi + 16]\njae @{waits}",  # the next byte, and the end
    "command waits": "cmp esi, 7\nje @{waits}\ncmp esi, 38\nje @{waits}",  # F_SETLKW, F_OFD_SETLKW
    "mutex": "cmp dword ptr [rdi], 0\njne @{waits}",
    "musl mutex": "cmp dword ptr [rdi + 4], 0\njne @{waits}",
    "writer": "test dword ptr [rdi], 0x40000002\njne @{waits}",  # a bit of musl's, and one of glibc's
    "holder": "cmp dword ptr [rdi], 1\nja @{waits}",  # the low bit only tells who had it last
    "musl holder": "cmp dword ptr [rdi], 0\njne @{waits}",
    "blocking": f"""
        mov eax, edi
        cmp eax, {MOST_DESCRIPTORS}
        jae @{{waits}}
        cmp qword ptr [rip + @slot.{RUN_DESCRIPTORS}], 0
        je @{{waits}}
        add rax, qword ptr [rip + @slot.{RUN_DESCRIPTORS}]
        cmp byte ptr [rax], {NONBLOCKING_SOCKET}
        jne @{{waits}}
    """,
}


def _finder(spec: Leaving) -> str:
    """The function of the C that finds what to wipe."""
    return "leave_frames" if spec.ends_frames else "stack_before_longjmp" if spec.is_longjmp else _PLAIN


def _label(spec: Leaving) -> str:
    return f"before_{_finder(spec)}_{spec.arguments}{'_by_pointer' if spec.is_by_pointer else ''}"


def _wiping(name: str, spec: Leaving, then: str) -> str:
    """`then` ends in a jump. A call that does not wait takes no branch on the way there."""
    if spec.is_early:
        return f"xor r10d, r10d\ncall @{wipe_label()}\n{then}"
    if spec.only_if is None:
        return f"call @{_label(spec)}\n{then}"
    test = _IF_IT_WAITS[spec.only_if].format(waits=f"{name}.waits")
    return f"{test}\n{name}.goes_on:\n{then}\n{name}.waits:\ncall @{_label(spec)}\njmp @{name}.goes_on"


def before_mark(name: str, spec: Leaving | None, then: str) -> str:
    """A mark may make an inner frame, which would take in old bytes."""
    return _wiping(name, spec, then) if spec and not spec.ends_frames else then


def after_mark(spec: Leaving | None) -> str:
    """A longjmp ends that frame too. rsp is then as at a call from the first frame that lives on."""
    return f"call @{_label(spec)}" if spec and spec.ends_frames else ""


def pointer_label(spec: Leaving) -> str:
    """Wipes, and jumps on to the import in r11."""
    return f"{_label(spec)}_{(spec.only_if or 'always').replace(' ', '_')}_and_on"


def routines(additions: Additions) -> str:
    specs, settings = sorted(additions.leavings, key=repr), additions.settings
    if not additions.walks_frames or additions.frame_table is None:
        return _clear_rare(settings) if additions.before_callbacks else ""
    at_imports = {_label(spec): spec for spec in specs if not spec.is_early}
    lines = [_clearing(name, spec, settings) for name, spec in at_imports.items()]
    by_pointer = {pointer_label(spec): spec for spec in specs if spec.is_by_pointer}
    lines += [f".routine {name}\n{_wiping(name, spec, JUMP_TO_R11)}" for name, spec in by_pointer.items()]
    finders = {*map(_finder, specs), *(_PLAIN for each in additions.before_callbacks if each.wipes)}
    lines += [*map(_wipe, sorted(finders)), _clear_every_vector(settings) if at_imports else "", _clear_rare(settings)]
    lines += [_erase_below(settings), _floor_of_frame(settings), _for_longjmp() if finders - {_PLAIN} else ""]
    steps = f".routine find_step\njmp @{'parsed' if additions.frame_table.calls is None else 'listed'}_step"
    return "\n".join([*lines, steps, ".embed leaving"])


def wipe_label(finder: str = _PLAIN) -> str:
    return f"wipe_{finder}"


def _clearing(name: str, spec: Leaving, settings: Settings) -> str:
    unused = ["rax", *ARGUMENTS[spec.arguments :], "r10"]
    if not spec.is_by_pointer:
        unused.append("r11")
    if spec.ends_frames:  # longjmp loads these too. The walk needs rbp.
        unused += ["rbx", "r12", "r13", "r14", "r15"]
    general = "\n".join(f"xor {each}, {each}" for each in unused) if "general" in settings.clear else ""
    return f"""
    .routine {name}
        {general}
        call @clear_every_vector
        jmp @{wipe_label(_finder(spec))}
    """


def _clear_rare(settings: Settings) -> str:
    """Clears the registers that hold nothing at any call, in any convention."""
    apx = "cmp byte ptr [rip + @has_apx], 0\nje @clear_rare.no_apx\ncall @clear_apx\nclear_rare.no_apx:"
    vectors = f"{clear_x87()}\ncmp dword ptr [rip + @level], {AVX}\nja @clear_high"
    return f"""
    .routine clear_rare
        cmp dword ptr [rip + @level], 0
        jne @clear_rare.known
        call @detect
    clear_rare.known:
        {apx if "general" in settings.clear else ""}
        {vectors if "vector" in settings.clear else ""}
        ret
    """


def _clear_every_vector(settings: Settings) -> str:
    with_sse = "\n".join(f"xorps xmm{n}, xmm{n}" for n in range(16))
    vectors = f"""
        cmp dword ptr [rip + @level], {AVX}
        jb @clear_every_vector.sse
        vzeroall
        ret
    clear_every_vector.sse:
        {with_sse}
    """
    return f".routine clear_every_vector\ncall @clear_rare\n{vectors if 'vector' in settings.clear else ''}\nret"


def _wipe(finder: str) -> str:
    """The stub's return address is at rsp, and the library's above that."""
    name, (push, pop) = wipe_label(finder), saving(*_KEPT)
    depth = 8 + 8 * len(_KEPT)
    raising = f"""
        pop rdx
        .outermost
        pop rbp
        sub rdx, rsp
        sub rdx, {depth + 8}
        {raise_words(name, len(_KEPT) + 1)}
        .saved rip, -8
    """
    zeros = (f"and qword ptr [rsp - {8 * n}], 0" for n in range(1, len(_KEPT) + _BELOW_SAVED + 1))
    newline = "\n"
    return f"""
    .routine {name}
        {push}
        lea rax, [rsp + {depth + 8}]
        push rbp
        .cfa rsp, {depth + 8}
        push rax                        ; these two are a `struct place`
        .cfa rsp, {depth + 16}
        mov rsi, rdi
        mov rdi, rsp
        call @{finder}
        mov r11, rax
        mov rsi, rdx
        {raising if finder == "leave_frames" else "add rsp, 16"}
        .cfa rsp, {depth}
        call @erase_below
        {pop}
        {newline.join(zeros)}
        ret
    """


def _erase_below(settings: Settings) -> str:
    """Zeroes the stack down to the floor in r11, if there is one, and what signals have left below it.

    rsi is the call's depth. An untouched tripwire stays, so that the call's own wipe is as short as ever. Below a deep
    call the words between are zeroed, since the rest of a signal's frame may lie there when its register area lies
    above the floor. Each piece is at most a page, and they go from high to low, so that a guard page is met.
    """
    overhang = tripwire.overhang(settings)
    under_run = f"{tripwire.unless_run_wipes('rax', 'erase_below.wired')}\nxor esi, esi\njmp @erase_below.clean"
    around_tripwire = f"""
        cmp byte ptr [rip + @tripwire_enabled], 1
        jne @erase_below.signalled
        {under_run if settings.may_rely_on_run else ""}
    erase_below.wired:
        {tripwire.check()}
        jne @erase_below.signalled
    erase_below.clean:
        xor eax, eax
        mov rdx, rsp
    erase_below.page:
        lea rdi, [rdx - {PAGE}]
        cmp rdi, r11
        cmovb rdi, r11
        mov rcx, rdx
        sub rcx, rdi
        mov rdx, rdi
        rep stosb byte ptr [rdi], al
        cmp rdx, r11
        ja @erase_below.page
        mov ecx, dword ptr [rip + @shallow]
        cmp rsi, rcx
        jbe @erase_below.done
        sub r11, {overhang}
    erase_below.gap:
        sub rdx, {tripwire.SPACING}
        mov rdi, rdx
        mov ecx, {tripwire.SPACING - tripwire.OFFSETS[0]}
        rep stosb byte ptr [rdi], al
        cmp rdx, r11
        ja @erase_below.gap
        ret
    erase_below.signalled:
    """
    return f"""
    .routine erase_below
        .clobbers rax, rcx, rdx, rsi, rdi, r10, r11
        test r11, r11
        je @erase_below.done
        {around_tripwire if settings.uses_tripwire and overhang <= tripwire.SPAN else ""}
        mov rax, r11
        jmp @erase_with_margin
    erase_below.done:
        ret
    """


def _floor_of_frame(settings: Settings) -> str:
    """What the C calls. It finds the floor that `release` would, and leaves the call counted.

    A coroutine's walk passes frames that have been written over since it started, and so may come with a wrong rbp.
    """
    return f"""
    .routine coroutines
        .clobbers rax
        {table("rax", settings)}
        sub rax, {-HAS_COROUTINES_AT}
        ret

    .routine floor_of_frame
        .clobbers caller_saved
        {table("r8", settings)}
        cmp byte ptr [r8 - {-HAS_COROUTINES_AT}], 0
        je @floor_of_frame.believed
        sub rsi, rdi
        cmp rsi, {-frames.SIZE}
        jne @floor_of_frame.none
        lea rax, [rdi + 1]
        add rax, qword ptr [rdi - {frames.SUSPENDS}]
        jne @floor_of_frame.believed
    floor_of_frame.none:
        xor eax, eax
        ret
    floor_of_frame.believed:
        mov r11, qword ptr [rdi - {frames.FLOOR}]
        mov r10, qword ptr [rdi - {frames.STAMP}]
        btr r10, {frames.GUEST_BIT}
        jb @floor_of_frame.trail
    floor_of_frame.granule:
        {index("r9d", "edi")}
        mov ecx, edi
        sub ecx, dword ptr [r8 + r9*8]  ; how far below rdi the floor lies
        js @floor_of_frame.trail
        cmp ecx, edi
        je @floor_of_frame.trail
        neg rcx
        add rcx, rdi
        cmp rcx, r11
        cmovb r11, rcx
        and rdi, {-GRANULE}
        cmp rcx, rdi
        lea rdi, [rdi - 1]
        jb @floor_of_frame.granule
    floor_of_frame.trail:
        call @follow_trail
        mov rax, r11
        ret
    """


def _for_longjmp() -> str:
    return f"""
    .routine note_coroutine
        .clobbers rax
        mov rax, rdi
        not rax
        mov qword ptr [rdi - {frames.SUSPENDS}], rax
        ret

    .routine count_frame_out
        push rbp
        .cfa rsp, 16
        .saved rbp, -16
        mov rbp, rdi
        call @release
        pop rbp
        .cfa rsp, 8
        .same rbp
        ret
    """
