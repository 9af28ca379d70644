"""The code that stands in for an entry point."""

from zeroize_patches.specs import Settings, Stub, Trampoline
from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT, FUNCTION_ALIGNMENT, PAGE
from zeroize_patches.x86_64.isolation import switch
from zeroize_patches.x86_64.memory import SAVED_RBX

from . import records, tripwire
from .registers import finish_label, trim_integers
from .stubs import stub_label
from .wipe import FRAME, GRAIN

# Beyond this the copy costs more than a record does.
MOST_COPIED = 256
# Room for what `arm` and `enter` push on their first call.
LEAST_LENGTH = 256


def entry_label(real: int) -> str:
    return f"entry_{real:x}"


def leave_label(entry: Trampoline) -> str:
    return f"leave_{finish_label(entry.clearing)}"


def _copy_area(copied: int) -> int:
    """Moves rsp, with the return address and rbp, by a multiple of the alignment that an argument may have."""
    return copied and -(-(copied + 16) // ARGUMENT_ALIGNMENT) * ARGUMENT_ALIGNMENT - 16


def wipe_length(entry: Trampoline) -> int:
    """Bytes below the saved rbp, which is 16 below the caller's frame."""
    length = entry.reserve - 16 if entry.copied is None else entry.reserve + _copy_area(entry.copied)
    return max(-(-length // GRAIN) * GRAIN, LEAST_LENGTH)


def inner_stub(entry: Trampoline) -> Stub:
    return Stub(entry.real, entry.reserve)


def inside_check(entry: Trampoline) -> str:
    """The library's own call through a pointer: the entry point that it came in by will wipe."""
    if entry.from_inside is None:
        return ""
    return f"""
        lea r11, [rip + @image_end]
        sub r11, qword ptr [rsp]
        cmp r11, qword ptr [rip + @image_size]
        jb @{stub_label(inner_stub(entry)) if entry.from_inside == "mark" else hex(entry.real)}
    """


def trampoline(entry: Trampoline, settings: Settings) -> str:
    name, endbr = entry_label(entry.real), "endbr64" * settings.branch_tracking
    head = f".align {FUNCTION_ALIGNMENT}\n.routine {name}\n{endbr}\n{inside_check(entry)}"
    if entry.isolated is None:
        return head + _wiping(name, entry, settings, endbr)
    inner = f"isolated_{entry.real:x}"
    outer = switch.outer(name, inner, entry, entry.isolated, endbr)
    return f"{head}{outer}\n.routine {inner}\n{_wiping(inner, entry, settings, endbr)}"


def _wiping(name: str, entry: Trampoline, settings: Settings, endbr: str) -> str:
    length = wipe_length(entry)
    arm = "arm_deep" if length + tripwire.SPACING > PAGE else "arm"
    call = f"call @{entry.real:#x}\n{name}.back:\n{trim_integers(entry.clearing.results, settings)}"
    pad = f".landing {name}.back\n{endbr}"
    if entry.copied is None:
        return (
            f"""
        mov r11d, {length + 16}
        call @enter
        .at rbx, rbx, {SAVED_RBX}
        call @{arm}
        add rsp, 8                      ; the callee sees the caller's own frame
        {records.IN_RECORD}
        {call}
        jmp @{leave_label(entry)}
        """
            + f"{pad}\njmp @unwind_record" * entry.unwinds
        )
    area = _copy_area(entry.copied)
    copy = (f"mov r11, qword ptr [rbp + {16 + n}]\nmov qword ptr [rsp + {n}], r11" for n in range(0, entry.copied, 8))
    forward = "\n".join([f"sub rsp, {area}", *copy]) if area else ""
    return (
        f"""
        push rbp
        .cfa rsp, 16
        mov rbp, rsp
        {FRAME}
        lea r11, [rbp - {length}]
        call @{arm}
        {forward}
        {call}
        mov ecx, {length}
        jmp @{finish_label(entry.clearing)}
    """
        + f"{pad}\nmov ecx, {length}\njmp @unwind" * entry.unwinds
    )
