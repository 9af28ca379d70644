"""The process that starts the audited command and traces it, to catch the faults of guarded code.

It is a process of its own because it must outlive the audit when the command leaves a daemon behind.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._search import ptrace
from zeroize_rewrite._search.launch import inherited_descriptors

from .entrances import AddressSpace, Entrances, GuardedCopy, admit, find_base

_EVENTS = (ptrace.FORK, ptrace.VFORK, ptrace.CLONE, ptrace.EXEC)
_LONGEST_INSTRUCTION = 15
# They go to the whole group, and are meant for the command.
_IGNORED = (
    signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2,
    signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU,
)  # fmt: skip


@dataclass
class CommandRun:
    entrances: list[Entrances]  # for each library
    exit_status: int = 0
    had_threads: bool = False
    was_traced: bool = True


def run_traced(command: Sequence[str], environment: Mapping[str, str], copies: Sequence[GuardedCopy]) -> CommandRun:
    ours, theirs = Pipe()
    with ours:
        with theirs:
            words = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            sentry = subprocess.Popen(words, pass_fds=[theirs.fileno(), *inherited_descriptors()])
        threading.Thread(target=sentry.wait, daemon=True).start()
        answer = None
        try:
            ours.send((command, environment, copies))
            answer = ours.recv()  # the command's process id, and at its end what was seen
            if isinstance(answer, int):
                answer = ours.recv()
        except (EOFError, ConnectionError):
            raise InputError(f"{command[0]}: the process that traced it was ended, so the audit is lost") from None
        finally:
            if isinstance(answer, int):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(answer, signal.SIGKILL)
    if not isinstance(answer, CommandRun):
        raise InputError(f"{command[0]}: {answer}")
    return answer


class _Sentry:
    def __init__(self, copies: Sequence[GuardedCopy]) -> None:
        self._copies = copies
        self._spaces: dict[int, AddressSpace] = {}  # by process, opened while it could still be read
        self._threaded: set[int] = set()
        self.run = CommandRun([Entrances() for _ in copies])

    def serve(self, until: int | None) -> None:
        """Until that process ends, or else until all have."""
        while stop := ptrace.next_stop():
            if not stop.has_ended:
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):  # killed meanwhile
                    ptrace.resume(stop, self._react(stop))
                continue
            self._forget(stop.tid)
            if stop.tid == until:
                self.run.exit_status = os.waitstatus_to_exitcode(stop.status)
                return

    def _react(self, stop: ptrace.WaitStatus) -> int:
        """Gives the signal to deliver."""
        if stop.event == ptrace.CLONE:
            self._threaded.add(_process_of(stop.tid))
            self.run.had_threads = True
        elif stop.event == ptrace.EXEC:
            self._forget(stop.tid)
            self._remember(stop.tid)
        elif stop.event == ptrace.FORK:
            self._remember(ptrace.event_message(stop.tid))
        elif stop.signal == signal.SIGSEGV and self._absorbs(stop.tid):
            return 0
        else:
            ptrace.hide_interruption(stop)
        return stop.signal

    def _remember(self, pid: int) -> None:
        with contextlib.suppress(OSError):  # it has ended, or was never readable
            self._spaces[pid] = AddressSpace(pid)

    def _forget(self, pid: int) -> None:
        self._threaded.discard(pid)
        if space := self._spaces.pop(pid, None):
            space.close()

    def _absorbs(self, tid: int) -> bool:
        """Whether the fault is the guard's, in which case the thread is set to go on."""
        registers, address = ptrace.general_registers(tid), ptrace.fault_address(tid)
        if not registers or address is None or not 0 <= address - registers["rip"] < _LONGEST_INSTRUCTION:
            return False
        pid = _process_of(tid)
        try:
            with contextlib.closing(AddressSpace(tid)) as space:
                return self._admits(tid, space, registers, pid not in self._threaded)
        except PermissionError:
            return pid in self._spaces and self._admits(tid, self._spaces[pid], registers, pid not in self._threaded)

    def _admits(self, tid: int, space: AddressSpace, registers: dict[str, int], is_alone: bool) -> bool:
        offset = space.file_offset(registers["rip"])
        for copy, seen in zip(self._copies, self.run.entrances, strict=True):
            if offset is not None and (base := find_base(copy, space, registers["rip"], offset)) is not None:
                ptrace.set_general_registers(tid, admit(copy, seen, space, base, registers, is_alone))
                return True
        return False


def _process_of(tid: int) -> int:
    return int(ptrace.status_of(tid)["Tgid"])


def _become(command: Sequence[str], environment: Mapping[str, str], gate: Connection) -> NoReturn:
    """Once it is traced. What Python's start-up did to the signals is undone."""
    try:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        gate.recv()
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        gate.send(f"cannot run it: {getattr(error, 'strerror', error)}")
    finally:
        os._exit(1)


def _main(line: Connection) -> None:
    os.set_inheritable(line.fileno(), False)
    inherited = list(inherited_descriptors())
    command, environment, copies = line.recv()
    ours, theirs = Pipe()
    if not (pid := os.fork()):
        ours.close()
        _become(command, environment, theirs)
    theirs.close()
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    for descriptor in inherited:  # whoever reads the command's output waits for all that hold it
        os.close(descriptor)
    try:
        ptrace.request(ptrace.SEIZE, pid, sum(1 << event for event in _EVENTS))
    except OSError as error:
        line.send(f"cannot trace it: {error.strerror}; --no-trace does without, and never says clean")
        return
    line.send(pid)
    ours.send(None)
    sentry = _Sentry(copies)
    sentry.serve(until=pid)
    with contextlib.suppress(ConnectionError):  # the audit was interrupted
        try:
            line.send(ours.recv())
        except EOFError:  # its exec closed the gate
            line.send(sentry.run)
    sentry.serve(until=None)


if __name__ == "__main__":
    # By the module's own name, under which the other side finds the classes.
    from zeroize_rewrite._audit import sentry as this_module

    with contextlib.suppress(KeyboardInterrupt, EOFError):
        this_module._main(Connection(int(sys.argv[1])))
