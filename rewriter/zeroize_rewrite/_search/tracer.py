"""Follows a command and its descendants, and hands each process over to be searched while its memory is still there."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from zeroize_rewrite._reports.search import Moment, Unsearched
from zeroize_rewrite._system import ptrace
from zeroize_rewrite._system.process import ProcessFiles, processor_seconds, status_of
from zeroize_rewrite._system.registers import ThreadState

from .conduct import Conduct
from .injection import KilledDuringSetUpError
from .learning import KeyUses
from .live import NOT_STOPPED, LiveSnapshot
from .modules import ModuleCache
from .recording import Recording
from .secret_set import SecretSet
from .snapshot import Snapshot

TRACE_OPTIONS = ptrace.FOLLOW_DESCENDANTS | 1 << ptrace.EXIT | ptrace.KILL_WITH_TRACER
_EXIT_THREAD = 60  # the system call that ends one thread, as against exit_group
_GRACE_SECONDS = 2  # between SIGTERM and SIGKILL
_CANCEL_SECONDS = 0.1  # how soon an interrupt from the user is noticed
_FAULTS = sum(1 << number - 1 for number in (signal.SIGTRAP, signal.SIGSEGV, signal.SIGBUS))

_NOT_WATCHED = "no keys were learned from a process that has 32 bits, or whose code cannot be read and changed"
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGSYS, signal.SIGTRAP)

Examine = Callable[[Snapshot, Moment, Recording | None, KeyUses | None], None]
# Whether it is time to search, given the processes that run and the seconds for which the tracer has held them up.
IsDue = Callable[[list[int], float], bool]


@dataclass
class _Tracee:
    """One process."""

    pid: int
    threads: set[int]  # those that have not begun to exit
    files: ProcessFiles | None = None
    recording: Recording | None = None
    uses: KeyUses | None = None
    killed: list[ThreadState] = field(default_factory=list)  # the threads that its exit has taken so far
    is_vforked: bool = False  # its parent cannot stop until it execs or exits
    needs_search: bool = True  # it has yet to be searched


class Tracer:
    def __init__(
        self, pid: int, examine: Examine, records: bool, learns_into: SecretSet | None, cancelled: threading.Event
    ) -> None:
        self._learns_into = learns_into
        self._first, self._examine, self._records, self._cancelled = pid, examine, records, cancelled
        self._tracees = {
            pid: _Tracee(pid, {pid}, needs_search=False)
        }  # by thread; until its exec it is not the command
        # The first stop of a new thread may be reported before its parent's fork or clone.
        self._early: dict[int, ptrace.WaitStatus] = {}
        self._held: dict[int, ptrace.WaitStatus] | None = None
        self._modules = ModuleCache()
        self.exit_status: int | None = None
        self.unsearched: list[Unsearched] = []
        self.notes: list[str] = []
        self.conduct = Conduct()
        self._is_ending, self._held_seconds = False, 0.0

    def follow(self, seconds: float | None, is_due: IsDue | None = None) -> None:
        """Runs until the command ends. After `seconds`, or once it is due, what still runs is searched and ended."""
        ends_it = seconds is not None or is_due is not None

        def is_done() -> bool:
            if not self._tracees or (not ends_it and self.exit_status is not None):
                return True
            return is_due is not None and is_due([tracee.pid for tracee in self._processes()], self._held_seconds)

        deadline = math.inf if seconds is None else time.monotonic() + seconds
        try:
            # With a time, a command that puts itself in the background is followed there.
            self._serve(is_done, deadline, is_commands_time=True)
            if self._cancelled.is_set() or not self._tracees:
                return
            held = self._pause_all()
            for tracee in self._processes():
                stopped = [ptrace.thread_state(tid) for tid in tracee.threads & held.keys()]
                self.unsearched += [Unsearched(tracee.pid, NOT_STOPPED.format(t)) for t in tracee.threads - held.keys()]
                self._search(tracee, "running", stopped)
            if not ends_it:
                self._detach_all(held.values())
                return
            if self.exit_status is not None:
                self.notes.append("the command had ended by then, but not all that it started")
            status = self.exit_status
            self._signal_all(signal.SIGTERM)
            for stop in held.values():
                with contextlib.suppress(ProcessLookupError):
                    ptrace.resume(stop, 0)
            self._serve(lambda: not self._tracees, time.monotonic() + _GRACE_SECONDS)
            self.exit_status = status
        finally:
            self._kill_rest()

    def _processes(self) -> list[_Tracee]:
        return list({tracee.pid: tracee for tracee in self._tracees.values()}.values())

    def _serve(self, is_done: Callable[[], bool], deadline: float, is_commands_time: bool = False) -> None:
        """With `is_commands_time`, the time for which the tracer holds the command up does not count."""
        while not is_done() and not self._cancelled.is_set() and time.monotonic() < deadline:
            if stop := ptrace.wait(min(deadline, time.monotonic() + _CANCEL_SECONDS)):
                started = time.monotonic()
                self._handle(stop)
                if is_commands_time:
                    deadline += (held := time.monotonic() - started)
                    self._held_seconds += held

    def _handle(self, stop: ptrace.WaitStatus) -> None:
        tracee = self._tracees.get(stop.tid)
        if tracee is None:
            self._handle_unknown(stop)
        elif stop.has_ended:
            self._on_end(tracee, stop)
        else:
            try:
                self._resume_or_hold(stop, self._dispatch(tracee, stop))
            except KilledDuringSetUpError as interruption:
                self._handle(interruption.stop)
            except (ProcessLookupError, FileNotFoundError):
                pass  # SIGKILL takes a thread out of any stop, and its end is reported next

    def _handle_unknown(self, stop: ptrace.WaitStatus) -> None:
        if stop.event == ptrace.EXIT:  # it was killed along with its parent, before the fork was reported
            self._early.pop(stop.tid, None)
            ptrace.request_if_alive(ptrace.DETACH, stop.tid)
        else:
            self._early[stop.tid] = stop

    def _dispatch(self, tracee: _Tracee, stop: ptrace.WaitStatus) -> int:
        """Gives the signal to deliver."""
        if stop.event in (ptrace.FORK, ptrace.VFORK, ptrace.CLONE):
            self._on_new_thread_or_process(
                tracee, ptrace.event_message(stop.tid), is_vforked=stop.event == ptrace.VFORK
            )
        elif stop.event == ptrace.EXEC:
            self._on_exec(tracee)
        elif stop.event == ptrace.EXIT:
            self._on_exit(tracee, stop.tid)
        elif any(each and each.handles_signal(stop) for each in (tracee.uses, tracee.recording)):
            return 0
        else:
            ptrace.hide_interruption(stop)  # a traced thread is woken even by a signal that it ignores
        return stop.signal

    def _resume_or_hold(self, stop: ptrace.WaitStatus, delivered: int) -> None:
        if self._held is None or stop.event == ptrace.EXIT or self._tracees[stop.tid].is_vforked:
            ptrace.resume(stop, delivered)
        elif stop.event == ptrace.STOP and not int(status_of(stop.tid)["SigPnd"], 16) & _FAULTS:
            self._held[stop.tid] = stop
        else:  # a trap of the recorder's must not be left for a process that has no tracer
            if stop.event != ptrace.STOP:
                ptrace.request(ptrace.INTERRUPT, stop.tid)  # any stop uses up an interrupt
            ptrace.request(ptrace.CONTINUE, stop.tid, delivered)

    def _on_new_thread_or_process(self, parent: _Tracee, tid: int, is_vforked: bool) -> None:
        if os.path.exists(f"/proc/{parent.pid}/task/{tid}"):
            parent.threads.add(tid)
            self._tracees[tid] = parent
        elif os.path.exists(f"/proc/{tid}"):
            child = self._tracees[tid] = _Tracee(tid, {tid}, is_vforked=is_vforked, needs_search=parent.needs_search)
            self._open(child)
            if parent.recording and child.files:
                child.recording = parent.recording.forked(child.files)
            if parent.uses:
                child.uses = parent.uses.forked(child.files)
            if self._learns_into and not child.files:
                self._learns_into.not_learned.add(_NOT_WATCHED)
        if early := self._early.pop(tid, None):
            self._handle(early)

    def _on_exec(self, tracee: _Tracee) -> None:
        """An exec leaves nothing of the old program. The thread that made it takes the process's id."""
        former = ptrace.event_message(tracee.pid)
        if former != tracee.pid:
            self._tracees.pop(former, None)
        if not tracee.needs_search and not self._is_ending:  # so far it was only the starter
            self.conduct.processor_seconds -= processor_seconds(tracee.pid)
        tracee.threads, tracee.killed, tracee.recording, tracee.uses = {tracee.pid}, [], None, None
        tracee.is_vforked, tracee.needs_search = False, True
        self._open(tracee)
        if tracee.files:
            self.conduct.add_start(tracee.files)
        if self._learns_into:
            self._start_learning(tracee, self._learns_into)
        if self._records and tracee.files and ptrace.general_registers(tracee.pid):
            tracee.recording = Recording(tracee.files, self._modules)
            tracee.recording.break_at_entry()

    def _start_learning(self, tracee: _Tracee, secret_set: SecretSet) -> None:
        if tracee.files is None or not ptrace.general_registers(tracee.pid):
            secret_set.not_learned.add(_NOT_WATCHED)
            return
        try:
            tracee.uses = KeyUses.start(tracee.pid, tracee.files, self._modules, secret_set)
        except OSError:
            secret_set.not_learned.add(_NOT_WATCHED)

    def _open(self, tracee: _Tracee) -> None:
        if tracee.files:
            tracee.files.close()
        try:
            tracee.files = ProcessFiles(tracee.pid, writable=self._records or bool(self._learns_into))
        except OSError:
            tracee.files = None

    def _on_exit(self, tracee: _Tracee, tid: int) -> None:
        """Each thread stops here with the memory still mapped, so the last one to come is the time to search."""
        state = ptrace.thread_state(tid)
        tracee.threads.discard(tid)
        if not tracee.threads:
            self._search(tracee, "exit", [state])
        elif state.value("orig_rax") != _EXIT_THREAD:
            tracee.killed.append(state)

    def _on_end(self, tracee: _Tracee, stop: ptrace.WaitStatus) -> None:
        del self._tracees[stop.tid]
        tracee.threads.discard(stop.tid)
        if stop.tid == self._first:
            self.exit_status = os.waitstatus_to_exitcode(stop.status)
        if stop.tid == tracee.pid:  # reported after every other thread
            if os.WIFSIGNALED(stop.status) and os.WTERMSIG(stop.status) in _CRASHES and not self._is_ending:
                self.conduct.crashes.append(os.WTERMSIG(stop.status))
            if tracee.needs_search:
                self.unsearched.append(Unsearched(tracee.pid, "it was killed before it could be searched"))
            if tracee.files:
                tracee.files.close()

    def _search(self, tracee: _Tracee, moment: Moment, threads: list[ThreadState]) -> None:
        if not tracee.needs_search or not threads:
            return
        tracee.needs_search = False
        if tracee.files is None:
            self.unsearched.append(Unsearched(tracee.pid, "it does not let its memory be read; try as root"))
            return
        tracee.files.use_thread(threads[0].tid)
        injected = tracee.recording.injected if tracee.recording else []
        try:
            snapshot = LiveSnapshot(tracee.pid, tracee.files, tracee.killed + threads, injected)
            self.conduct.add_end(snapshot)
            self._examine(snapshot, moment, tracee.recording, tracee.uses)
        except OSError as error:
            self.unsearched.append(Unsearched(tracee.pid, f"its memory could not be read: {error.strerror}"))

    def _pause_all(self) -> dict[int, ptrace.WaitStatus]:
        held = self._held = {}
        for tid in self._tracees:
            ptrace.request_if_alive(ptrace.INTERRUPT, tid)
        self._serve(
            lambda: all(tracee.threads <= held.keys() for tracee in self._processes()),
            time.monotonic() + ptrace.STOP_SECONDS,
        )
        self._held = None
        return {tid: stop for tid, stop in held.items() if tid in self._tracees and tid in self._tracees[tid].threads}

    def _detach_all(self, held: Iterable[ptrace.WaitStatus]) -> None:
        for tracee in self._processes():
            if tracee.threads:
                self.notes.append(f"process {tracee.pid} outlived the command; it was searched then, and left running")
            with contextlib.suppress(OSError):
                if tracee.recording:
                    tracee.recording.disable()
                if tracee.uses:
                    tracee.uses.breakpoints.remove()
            if tracee.files:
                tracee.files.close()
        for stop in held:
            ptrace.request_if_alive(ptrace.DETACH, stop.tid)
        self._tracees.clear()

    def _signal_all(self, number: int) -> None:
        self._is_ending = True
        for tracee in self._processes():
            tracee.needs_search = False
            with contextlib.suppress(ProcessLookupError):
                os.kill(tracee.pid, number)

    def _kill_rest(self) -> None:
        status, deadline = self.exit_status, time.monotonic() + ptrace.STOP_SECONDS
        self._held = None
        self._signal_all(signal.SIGKILL)
        for tid in self._tracees:  # an error may have left one stopped on its way out
            ptrace.request_if_alive(ptrace.CONTINUE, tid)
        while self._tracees and (stop := ptrace.wait(deadline)):
            self._handle(stop)
            self._signal_all(signal.SIGKILL)
        self.exit_status = status
