"""The ptrace requests that control a traced thread, and a thread to make them from."""

import contextlib
import ctypes
import errno
import os
import signal
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from .registers import GENERAL, GENERAL_SET, NT_FPREGSET, NT_PRSTATUS, NT_X86_XSTATE, ThreadState

CONTINUE, DETACH, SEIZE, INTERRUPT, LISTEN = 7, 17, 0x4206, 0x4207, 0x4208
_GET_EVENT, _GET_SIGNAL, _GET_REGISTERS, _SET_REGISTERS, _GET_MASK, _SET_MASK = (
    0x4201, 0x4202, 0x4204, 0x4205, 0x420A, 0x420B,
)  # fmt: skip
FORK, VFORK, CLONE, EXEC, EXIT, STOP = 1, 2, 3, 4, 6, 128  # events; the option that asks for one is 1 << event
KILL_WITH_TRACER = 1 << 20
FOLLOW_DESCENDANTS = sum(1 << event for event in (FORK, VFORK, CLONE, EXEC))
STOP_SECONDS = 5  # a thread that takes longer to stop is in an uninterruptible wait
_ANY_KIND_OF_THIS_THREAD = 0x40000000 | 0x20000000  # __WALL | __WNOTHREAD
_LARGEST_REGISTER_SET, _SIGINFO = 64 << 10, 128
_CODE_AND_ADDRESS = struct.Struct("<8xi4xQ")  # in a siginfo_t
_LONGEST_NAP = 0.01
_RESTART_UNLESS_HANDLED = 514  # ERESTARTNOHAND
# The calls that fail with EINTR after a mere stop (signal(7)), and have then done nothing: reads and writes on a
# socket with a timeout, connect, accept, semop, sigtimedwait, io_getevents, epoll_wait and io_uring_enter.
_NOT_RESTARTED = {0, 1, 19, 20, 42, 43, 44, 45, 46, 47, 65, 128, 208, 220, 232, 281, 288, 299, 307, 426, 441}
_WORD = 1 << 64

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
_libc.ptrace.restype = ctypes.c_long
_Result = TypeVar("_Result")


class WaitStatus(NamedTuple):
    tid: int
    status: int

    @property
    def has_ended(self) -> bool:
        return not os.WIFSTOPPED(self.status)

    @property
    def event(self) -> int:
        return self.status >> 16

    @property
    def signal(self) -> int:
        """The signal that the thread was about to receive; 0 at any other stop."""
        return 0 if self.event else os.WSTOPSIG(self.status)

    @property
    def is_job_stop(self) -> bool:
        return self.event == STOP and os.WSTOPSIG(self.status) != signal.SIGTRAP


def on_own_thread(work: Callable[[], _Result], cancelled: threading.Event) -> _Result:
    """A tracer is a thread. A new one sees none of the caller's children, and its end lets go of every tracee."""
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(work).result()
        finally:
            cancelled.set()  # after Ctrl-C, which only this thread sees


def request(kind: int, tid: int, data: int = 0, address: int = 0) -> None:
    if _libc.ptrace(kind, tid, address, data) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def request_if_alive(kind: int, tid: int, data: int = 0) -> None:
    """SIGKILL can end a thread at any time, even during a stop."""
    with contextlib.suppress(ProcessLookupError):
        request(kind, tid, data)


def wait(deadline: float, tid: int = -1) -> WaitStatus | None:
    """None once `time.monotonic()` has passed the deadline."""
    started = time.monotonic()
    while True:
        which, status = os.waitpid(tid, os.WNOHANG | _ANY_KIND_OF_THIS_THREAD)
        if which:
            return WaitStatus(which, status)
        if (now := time.monotonic()) >= deadline:
            return None
        time.sleep(min((now - started) / 8, _LONGEST_NAP))  # events come in bursts


def next_stop() -> WaitStatus | None:
    """Waits as long as it takes. None once no tracee is left."""
    try:
        return WaitStatus(*os.waitpid(-1, _ANY_KIND_OF_THIS_THREAD))
    except ChildProcessError:
        return None


def resume(stop: WaitStatus, delivered: int) -> None:
    """A process that job control has stopped stays so until it is continued."""
    request(LISTEN if stop.is_job_stop else CONTINUE, stop.tid, delivered)


def event_message(tid: int) -> int:
    message = ctypes.c_uint64()
    request(_GET_EVENT, tid, ctypes.addressof(message))
    return message.value


def fault_address(tid: int) -> int | None:
    """None if the signal at this stop was sent by a process, and is not a trap or a fault."""
    information = ctypes.create_string_buffer(_SIGINFO)
    request(_GET_SIGNAL, tid, ctypes.addressof(information))
    code, address = _CODE_AND_ADDRESS.unpack_from(information)
    return int(address) if code > 0 else None


def exchange_signal_mask(tid: int, mask: int) -> int:
    old, new = ctypes.c_uint64(), ctypes.c_uint64(mask % _WORD)
    request(_GET_MASK, tid, ctypes.addressof(old), ctypes.sizeof(old))
    request(_SET_MASK, tid, ctypes.addressof(new), ctypes.sizeof(new))
    return old.value


def thread_state(tid: int) -> ThreadState:
    try:
        vector = _register_set(tid, NT_X86_XSTATE)
    except OSError:  # a processor without XSAVE
        vector = _register_set(tid, NT_FPREGSET)
    return ThreadState(tid, _register_set(tid, NT_PRSTATUS), vector)


def general_registers(tid: int) -> dict[str, int]:
    """Empty for a 32-bit process."""
    content = _register_set(tid, NT_PRSTATUS)
    return dict(zip(GENERAL, GENERAL_SET.unpack(content), strict=True)) if len(content) == GENERAL_SET.size else {}


def set_general_registers(tid: int, values: dict[str, int]) -> None:
    area = ctypes.create_string_buffer(GENERAL_SET.pack(*(values[name] % _WORD for name in GENERAL)))
    vector = (ctypes.c_uint64 * 2)(ctypes.addressof(area), GENERAL_SET.size)
    request(_SET_REGISTERS, tid, ctypes.addressof(vector), NT_PRSTATUS)


def hide_interruption(stop: WaitStatus) -> None:
    """Makes a system call go on that only the tracing has interrupted. If a handler runs, it still gives EINTR."""
    if stop.signal or (stop.event == STOP and not stop.is_job_stop):
        values = general_registers(stop.tid)
        if values and values["orig_rax"] in _NOT_RESTARTED and values["rax"] == _WORD - errno.EINTR:
            set_general_registers(stop.tid, values | {"rax": -_RESTART_UNLESS_HANDLED})


def _register_set(tid: int, kind: int) -> bytes:
    area = ctypes.create_string_buffer(_LARGEST_REGISTER_SET)
    vector = (ctypes.c_uint64 * 2)(ctypes.addressof(area), len(area))
    request(_GET_REGISTERS, tid, ctypes.addressof(vector), kind)
    return ctypes.string_at(area, vector[1])
