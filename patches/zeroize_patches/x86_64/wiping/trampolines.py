"""Emits the trampoline of an entry point, which calls the real function and then goes on to clear and wipe."""

from zeroize_patches.specs import InsideCall, Mark, Settings, Trampoline, WrapStrategy
from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT, FUNCTION_ALIGNMENT, PAGE
from zeroize_patches.x86_64.directives import scratch, usually

from . import callers, frames, inner_frames, tripwire
from .frames import FRAME
from .inner_frames import LEAST_LENGTH, InnerFrame
from .marks import with_size
from .registers import finish_label, leave_label, trim_integers
from .stubs import marking
from .wipe import GRAIN

# The return address and rbp. A length counts from the saved rbp, and a reserve from the caller's rsp.
LINKAGE = 16


def entry_label(real: int) -> str:
    return f"entry_{real:x}"


def _rounded(length: int) -> int:
    return max(-(-length // GRAIN) * GRAIN, LEAST_LENGTH)


def frameless_length(reserve: int) -> int:
    return _rounded(reserve - LINKAGE)


def frame_size(entry: Trampoline) -> int:
    """The frame's bytes below the saved rbp. In all, rsp moves by a multiple of the alignment of any argument."""
    if entry.strategy is not WrapStrategy.FIXED_FRAME:
        return frames.SIZE + inner_frames.copy_area(entry.copied)
    return -(-(entry.copied + LINKAGE) // ARGUMENT_ALIGNMENT) * ARGUMENT_ALIGNMENT - LINKAGE if entry.copied else 0


def wipe_length(entry: Trampoline) -> int:
    """The bytes to wipe below the saved rbp, unless a mark lowers the floor."""
    if entry.is_frameless:
        return frameless_length(entry.reserve)
    return _rounded(entry.reserve + entry.headroom + frame_size(entry))


def inner_mark(entry: Trampoline) -> Mark:
    copied = None if entry.is_frameless else entry.copied
    return Mark(entry.reserve, copied, entry.strategy is WrapStrategy.FORWARDING_FRAME, entry.frees_r10)


def prologue(entry: Trampoline, settings: Settings) -> str:
    """Sends calls from the library or its group on to the function, since the call that is running will wipe."""
    name, real = entry_label(entry.real), hex(entry.real)
    landing = settings.branch_target if entry.is_branch_target else ""
    start = f".align {FUNCTION_ALIGNMENT}\n.routine {name}\n.shares_record\n{landing}\n"
    if entry.inside_call is InsideCall.WIPE:
        return start
    # The exits, or the saver, make the same test. A call through a pointer is often a short one.
    is_inline = entry.is_frameless or settings.is_partial or (entry.is_taken and entry.inside_call is InsideCall.JUMP)
    test = callers.from_outside(settings) if is_inline else "call @is_own_or_member"
    if entry.inside_call is InsideCall.JUMP:
        if is_inline and settings.group:  # with no taken branch on the way for the file's own calls
            own = callers.in_this_file("r11", "qword ptr [rsp]")
            return f"{start}{own}\n{usually('jb', real)}\ncall @is_member\njb @{real}\n"
        return f"{start}{test}\n{usually('jb', real)}\n"
    mark = inner_mark(entry)
    if entry.is_frameless or settings.is_partial or not entry.frees_r10:
        return f"{start}{test}\njae @{name}.outside\n{marking(mark, real)}\n{name}.outside:\n"
    start += scratch("r11", f"mov r11d, {mark.reserve}\ncall @mark_if_inside\n{usually('jae', real)}")
    if entry.serves_as_inner_frame:
        return f"{start}\n"
    return f"{start}\ntest r11d, r11d\n{inner_frames.enter_short(real, InnerFrame.of(mark), 'jne')}\n"


def wiping(name: str, entry: Trampoline, settings: Settings) -> str:
    length = wipe_length(entry)
    touch_pages = "call @probe" if length + tripwire.SPACING > PAGE else ""
    if entry.is_frameless:
        return f"""
        {with_size("count_in", entry.reserve)}
        lea r11, [rsp - {length + 8}]
        {touch_pages}
        call @arm
        jmp @{entry.real:#x}
        """
    size, finish = frame_size(entry), finish_label(entry.clearing)
    if entry.strategy is WrapStrategy.FIXED_FRAME:
        begin, end = "call @arm", f"mov ecx, {length}\njmp @{finish}"
        if entry.has_sparse_tripwire:
            begin, end = "call @arm_sparse", f"mov rcx, {-length}\njmp @{finish}"
        pad = f".landing {name}.back\n{settings.branch_target}\nmov ecx, {length}\njmp @unwind"
    else:
        begin, end, pad = "call @claim", f"jmp @{leave_label(entry.clearing)}", f".landing {name}.back, shared"
    if entry.strategy is WrapStrategy.FORWARDING_FRAME:
        begin += f"\nmov qword ptr [rbp - {frames.FORWARDS}], {entry.copied + 1}"
    return f"""
        push rbp
        .cfa rsp, 16
        mov rbp, rsp
        {FRAME}
        lea r11, [rbp - {length}]
        {touch_pages}
        {f"sub rsp, {size}" if size else ""}
        {begin}
        {inner_frames.copy_arguments(f"{name}.copy", entry.copied, ("rbp", 16), ("rsp", 0))}
        call @{entry.real:#x}
    {name}.back:
        {trim_integers(entry.clearing.results, settings)}
        {end}
        {pad if entry.unwinds else ""}
    """
