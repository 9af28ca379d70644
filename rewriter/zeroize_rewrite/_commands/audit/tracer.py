"""Traces the processes of an audited command, and handles the faults and traps that the audit itself causes."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from zeroize_patches.x86_64.audit.guard import ANNOUNCEMENT, ANNOUNCEMENT_MARK

from zeroize_rewrite._system import ptrace
from zeroize_rewrite._system.process import AddressSpace, process_of

from . import breakpoints
from .interception import GuardedCopy, Interceptions, bases, redirect_thread

_LONGEST_INSTRUCTION = 15
_TRAP_BIT = 1 << signal.SIGTRAP - 1


@dataclass
class CommandRun:
    interceptions: list[Interceptions]  # for each library
    exit_status: int = 0
    was_traced: bool = True


class AuditTracer:
    def __init__(self, copies: Sequence[GuardedCopy]) -> None:
        self._copies = copies
        self._spaces: dict[int, AddressSpace] = {}  # by process, opened while it could still be read
        self._threaded: set[int] = set()
        self.run = CommandRun([Interceptions() for _ in copies])

    def serve(self, until: int | None) -> None:
        """Handles stops until the given process ends, or else until all have ended."""
        while stop := ptrace.next_stop():
            if not stop.has_ended:
                with contextlib.suppress(ProcessLookupError):  # killed meanwhile
                    ptrace.resume(stop, self._signal_to_deliver(stop))
                continue
            self._forget(stop.tid)
            if stop.tid == until:
                self.run.exit_status = os.waitstatus_to_exitcode(stop.status)
                return

    def _signal_to_deliver(self, stop: ptrace.WaitStatus) -> int:
        with contextlib.suppress(OSError):  # it is ending, or its memory is closed to us
            if stop.event == ptrace.CLONE:
                self._on_new_thread(stop.tid)
            elif stop.event == ptrace.EXEC:
                self._forget(stop.tid)
                self._spaces[stop.tid] = AddressSpace(stop.tid, writable=True)
            elif stop.event == ptrace.FORK:
                child = ptrace.event_message(stop.tid)
                self._spaces[child] = AddressSpace(child, writable=True)
            elif self._handles_signal(stop):
                return 0
            else:
                ptrace.hide_interruption(stop)
        return stop.signal

    def _forget(self, pid: int) -> None:
        self._threaded.discard(pid)
        if space := self._spaces.pop(pid, None):
            space.close()

    def _on_new_thread(self, tid: int) -> None:
        if (pid := process_of(tid)) not in self._threaded:
            self._threaded.add(pid)
            self._insert_breakpoints(tid)

    def _handles_signal(self, stop: ptrace.WaitStatus) -> bool:
        """Whether the audit caused this signal. If it did, the thread is made ready to go on."""
        if stop.signal not in (signal.SIGSEGV, signal.SIGTRAP, ANNOUNCEMENT):
            return False
        if not (registers := ptrace.general_registers(stop.tid)):
            return False
        if stop.signal == ANNOUNCEMENT:
            is_announcement = registers["r8"] == ANNOUNCEMENT_MARK
            if is_announcement and process_of(stop.tid) in self._threaded:
                self._insert_breakpoints(stop.tid)
            return is_announcement
        if (address := ptrace.fault_address(stop.tid)) is None:
            return False
        if stop.signal == signal.SIGTRAP:
            return self._handles_breakpoint(stop.tid, registers | {"rip": registers["rip"] - len(breakpoints.INT3)})
        return 0 <= address - registers["rip"] < _LONGEST_INSTRUCTION and self._handles_guard_fault(stop.tid, registers)

    def _insert_breakpoints(self, tid: int) -> None:
        with self._space_of(tid) as space:
            for copy, seen, base in self._loaded(space):
                seen.had_threads = True
                breakpoints.insert_all(copy, space, base)

    def _handles_guard_fault(self, tid: int, registers: dict[str, int]) -> bool:
        with self._space_of(tid) as space:
            for copy, seen, base in self._loaded(space):
                if any(registers["rip"] - base in addresses for addresses in copy.guarded):
                    is_alone = process_of(tid) not in self._threaded
                    is_at_start = is_alone or registers["rip"] - base in copy.first_bytes
                    ptrace.set_general_registers(tid, redirect_thread(copy, seen, space, base, registers, is_at_start))
                    return True
        return False

    def _handles_breakpoint(self, tid: int, registers: dict[str, int]) -> bool:
        with self._space_of(tid) as space:
            for copy, seen, base in self._loaded(space):
                if registers["rip"] - base not in copy.first_bytes:
                    continue
                breakpoints.remove(copy, space, base, registers["rip"] - base)
                blocked = breakpoints.open_call_mask(copy, space, base, registers["fs_base"])
                if blocked is None and not breakpoints.may_be_inside(copy, space, base):
                    registers = redirect_thread(copy, seen, space, base, registers, is_at_start=True)
                elif blocked is not None and blocked & _TRAP_BIT:  # the kernel has unblocked it
                    ptrace.exchange_signal_mask(tid, ptrace.exchange_signal_mask(tid, 0) | _TRAP_BIT)
                ptrace.set_general_registers(tid, registers)
                return True
        return False

    def _loaded(self, space: AddressSpace) -> Iterator[tuple[GuardedCopy, Interceptions, int]]:
        for copy, seen in zip(self._copies, self.run.interceptions, strict=True):
            yield from ((copy, seen, base) for base in bases(copy, space))

    def _space_of(self, tid: int) -> contextlib.AbstractContextManager[AddressSpace]:
        try:
            return contextlib.closing(AddressSpace(tid, writable=True))
        except PermissionError:
            if earlier := self._spaces.get(process_of(tid)):
                return contextlib.nullcontext(earlier)
            raise
