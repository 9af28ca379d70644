"""Keeps the library's own code non-executable unless a call is open, so that any other entry into it faults.

A tracer sees the fault. It sends a call to a spare probe, and anything else to `RESUME`.
"""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.system import GETPID, MPROTECT, SIGPROCMASK, saving

from .snapshot import POP_ALL, PUSH_ALL

RESUME = "resume"
# A process tells the tracer that it has loaded the library by this signal, with this value in r8.
ANNOUNCEMENT, ANNOUNCEMENT_MARK = signal.SIGURG.value, 0x7A65726F
_EXECUTABLE, _SET_MASK, _MASK_BYTES = 4, 2, 8
_YIELD, _GETTID, _TKILL = 24, 186, 200


class GuardedPages(NamedTuple):
    start: int
    size: int
    protection: int  # without PROT_EXEC


def loader_label(target: int) -> str:
    return f"for_loader_{target:x}"


def routines(guarded: Sequence[GuardedPages]) -> str:
    """`open_code` and `shut_code` destroy the scratch registers, use 16 bytes of stack, and give the signal mask."""
    protect = "\n".join(
        f"""
        lea rdi, [rip + @{pages.start:#x}]
        mov esi, {pages.size}
        lea edx, [r9 + {pages.protection}]
        mov eax, {MPROTECT}
        syscall
        """
        for pages in guarded
    )
    return f"""
    .routine open_unwatched
        .outermost
        lock inc qword ptr [rip + @unwatched_calls]
    open_code:
        mov r8d, 1
        mov r9d, {_EXECUTABLE}
        jmp @count_open_calls
    shut_code:
        mov r8, -1
        xor r9d, r9d
    count_open_calls:
        push -1                         ; a signal handler that calls the library must not find the lock taken
        {_exchange_signal_mask()}
        mov eax, {GETPID}
        syscall
        mov edx, eax
    count_open_calls.wait:              ; the lock names its process, since a fork leaves its holder behind
        mov eax, dword ptr [rip + @guard_lock]
        cmp eax, edx
        jne @count_open_calls.take
        mov eax, {_YIELD}
        syscall
        jmp @count_open_calls.wait
    count_open_calls.take:
        lock cmpxchg dword ptr [rip + @guard_lock], edx
        jne @count_open_calls.wait
        test eax, eax
        mov rax, qword ptr [rip + @open_calls]
        lea rcx, [rax + r8]
        mov qword ptr [rip + @open_calls], rcx
        je @count_open_calls.compare
        test rcx, rcx                   ; its holder may have counted and not yet changed the pages
        je @count_open_calls.protect
        mov r9d, {_EXECUTABLE}
        jmp @count_open_calls.protect
    count_open_calls.compare:
        add rax, rcx
        cmp rax, 1                      ; from 0 to 1, or from 1 to 0
        jne @count_open_calls.done
    count_open_calls.protect:
        {protect}
    count_open_calls.done:
        mov dword ptr [rip + @guard_lock], 0
        mov r8, qword ptr [rsp]
        {_exchange_signal_mask()}
        pop rax
        mov rax, r8
        ret

    .routine announce
        .outermost
        {_announce() if guarded else ""}
        ret

    .routine {RESUME}                   ; returns to the word at rsp, with the code open for good
        .outermost
        pushfq
        {PUSH_ALL}
        call @open_unwatched
        {POP_ALL}
        popfq
        ret {RED_ZONE}
    """


def _announce() -> str:
    return f"""
        push {~(1 << ANNOUNCEMENT - 1)}
        {_exchange_signal_mask()}
        mov eax, {_GETTID}
        syscall
        mov edi, eax
        mov esi, {ANNOUNCEMENT}
        mov r8d, {ANNOUNCEMENT_MARK}
        mov eax, {_TKILL}
        syscall
        xor r8d, r8d
        {_exchange_signal_mask()}
        pop rax
    """


def _exchange_signal_mask() -> str:
    """With the word at rsp."""
    return f"""
        mov edi, {_SET_MASK}
        mov rsi, rsp
        mov rdx, rsp
        mov r10d, {_MASK_BYTES}
        mov eax, {SIGPROCMASK}
        syscall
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
        call @shut_code
        lock dec qword ptr [rip + @unwatched_calls]
        {give_back}
        ret
    """
