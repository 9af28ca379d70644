"""The ways into guarded code that no probe watches. runtime/audit/guard.c keeps that code shut between calls.

A tracer sees any other entry as a fault. It sends a call to a spare probe, and anything else to `RESUME`.
"""

import signal
from typing import NamedTuple

from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.system import saving

from .snapshot import POP_ALL, PUSH_ALL

RESUME = "resume"
# A process tells the tracer that it has loaded the library by this signal, with this value in r8.
ANNOUNCEMENT, ANNOUNCEMENT_MARK = signal.SIGURG.value, 0x7A65726F


class GuardedPages(NamedTuple):
    offset: int  # from the file's lowest address
    size: int
    protection: int  # without PROT_EXEC


def loader_label(target: int) -> str:
    return f"for_loader_{target:x}"


def resume() -> str:
    return f"""
    .routine {RESUME}                   ; returns to the word at rsp, with the code open for good
        .outermost
        pushfq
        {PUSH_ALL}
        call @open_unwatched
        {POP_ALL}
        popfq
        ret {RED_ZONE}
    """


def for_loader(target: int) -> str:
    """Stands in for a constructor, a destructor or an IFUNC resolver, which is not judged."""
    push, pop = saving("rdi", "rsi", "rdx")
    keep, give_back = saving("rax")
    return f"""
    .routine {loader_label(target)}
        endbr64
        {push}
        call @open_unwatched
        {pop}
        {keep}
        call @{target:#x}
        mov qword ptr [rsp], rax
        call @shut_unwatched
        {give_back}
        ret
    """
