"""Wipes before the library waits, or leaves by another way than a return.

No hint is believed here. runtime/leaving walks the running call's own frames, and each of those tells its floor.
"""

from zeroize_patches.specs import Additions, Leaving, Settings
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
OWN_STACK = 736
_KEPT = (*ARGUMENTS, "rax", "r11")
_BELOW_SAVED = 4  # words that `erase` and its caller push
# A stream's next byte and the end of its buffer, in the FILE of glibc and of musl.
_NEXT_BYTE, _BUFFER_END = 8, 16


def _label(spec: Leaving) -> str:
    if spec.is_early:
        return _wipe_label(ends_frames=False)
    kind = "longjmp" if spec.ends_frames else "getc" if spec.reads_buffer else "leaving"
    return f"before_{kind}_{spec.arguments}{'_by_pointer' if spec.is_by_pointer else ''}"


def before_mark(spec: Leaving | None) -> str:
    """A mark may make an inner frame, which would take in old bytes."""
    return f"call @{_label(spec)}" if spec and not spec.ends_frames else ""


def after_mark(spec: Leaving | None) -> str:
    """A longjmp ends that frame too. rsp is then as at a call from the first frame that lives on."""
    return f"call @{_label(spec)}" if spec and spec.ends_frames else ""


def pointer_label(spec: Leaving) -> str:
    """Wipes, and jumps on to the import in r11."""
    return f"{_label(spec)}_and_on"


def routines(additions: Additions) -> str:
    specs, settings = sorted(additions.leavings), additions.settings
    if not specs or additions.frame_table is None:
        return ""
    wipes = (_wipe(ends_frames) for ends_frames in sorted({spec.ends_frames for spec in specs}))
    helpers = _clear_every_vector(settings), _erase_below(settings), _for_the_walk(settings)
    clearings = (_clearing(spec, settings) for spec in specs if not spec.is_early)
    steps = f".routine find_step\njmp @{'listed' if additions.frame_table.calls is not None else 'parsed'}_step"
    return "\n".join([*clearings, *wipes, *helpers, steps, ".embed leaving"])


def _wipe_label(ends_frames: bool) -> str:
    return "wipe_left_frames" if ends_frames else "wipe_dead_stack"


def _clearing(spec: Leaving, settings: Settings) -> str:
    name, unused = _label(spec), ["rax", *ARGUMENTS[spec.arguments :], "r10"]
    if not spec.is_by_pointer:
        unused.append("r11")
    if spec.ends_frames:  # longjmp loads these too. The walk needs rbp.
        unused += ["rbx", "r12", "r13", "r14", "r15"]
    buffered = f"""
        mov rax, qword ptr [rdi + {_NEXT_BYTE}]
        cmp rax, qword ptr [rdi + {_BUFFER_END}]
        jae @{name}.empty
        ret
    {name}.empty:
    """
    by_pointer = f".routine {pointer_label(spec)}\ncall @{name}\n{JUMP_TO_R11}"
    general = "\n".join(f"xor {each}, {each}" for each in unused) if "general" in settings.clear else ""
    return f"""
    .routine {name}
        {buffered if spec.reads_buffer else ""}
        {general}
        call @clear_every_vector
        jmp @{_wipe_label(spec.ends_frames)}
    {by_pointer if spec.is_by_pointer else ""}
    """


def _clear_every_vector(settings: Settings) -> str:
    clears = "vector" in settings.clear
    apx = "cmp byte ptr [rip + @has_apx], 0\nje @clear_every_vector.no_apx\ncall @clear_apx\nclear_every_vector.no_apx:"
    with_sse = "\n".join(f"xorps xmm{n}, xmm{n}" for n in range(16))
    vectors = f"""
        {clear_x87()}
        cmp dword ptr [rip + @level], {AVX}
        jb @clear_every_vector.sse
        vzeroall
        ja @clear_high
        ret
    clear_every_vector.sse:
        {with_sse}
    """
    return f"""
    .routine clear_every_vector
        cmp dword ptr [rip + @level], 0
        jne @clear_every_vector.known
        call @detect
    clear_every_vector.known:
        {apx if "general" in settings.clear else ""}
        {vectors if clears else ""}
        ret
    """


def _wipe(ends_frames: bool) -> str:
    """The stub's return address is at rsp, and the library's above that."""
    name, (push, pop) = _wipe_label(ends_frames), saving(*_KEPT)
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
    zeros = (f"mov qword ptr [rsp - {8 * n}], r10" for n in range(1, len(_KEPT) + _BELOW_SAVED + 1))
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
        call @{"leave_frames" if ends_frames else "stack_of_call"}
        mov r11, rax
        mov rsi, rdx
        {raising if ends_frames else "add rsp, 16"}
        .cfa rsp, {depth}
        call @erase_below
        {pop}
        xor r10d, r10d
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


def _for_the_walk(settings: Settings) -> str:
    """What the C calls. `floor_of_frame` finds what `release` would, and leaves the call counted."""
    return f"""
    .routine floor_of_frame
        .clobbers caller_saved
        mov r11, qword ptr [rdi - {frames.FLOOR}]
        mov r10, qword ptr [rdi - {frames.STAMP}]
        {table("r8", settings)}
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

    .routine has_coroutines_below
        .clobbers rax
        {table("rax", settings)}
        sub rax, {-HAS_COROUTINES_AT}
        ret
    """
