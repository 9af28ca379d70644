"""Makes a stopped process, which has one thread, carry out a system call."""

import signal
import time

from zeroize_rewrite._system import ptrace

TRAP, SYSCALL = b"\xcc", b"\x0f\x05"
ALL_BUT_TRAPS = ~(1 << signal.SIGTRAP - 1)  # a signal mask
_SYSCALL_ARGUMENTS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")


class KilledDuringSetUpError(Exception):
    """The process was killed meanwhile."""

    def __init__(self, stop: ptrace.WaitStatus) -> None:
        self.stop = stop


def system_call(tid: int, values: dict[str, int], number: int, arguments: tuple[int, ...]) -> int:
    """Runs the `syscall; int3` at rip."""
    ptrace.set_general_registers(tid, values | dict(zip(_SYSCALL_ARGUMENTS, arguments, strict=False)) | {"rax": number})
    result = run_to_trap(tid)["rax"]
    return result - (1 << 64) if result >> 63 else result


def run_to_trap(tid: int) -> dict[str, int]:
    """Gives the registers there. Other signals are blocked, but for those that cannot be."""
    ptrace.request(ptrace.CONTINUE, tid)
    while True:
        if (stop := ptrace.wait(time.monotonic() + ptrace.STOP_SECONDS, tid)) is None:
            continue
        if stop.has_ended or stop.event == ptrace.EXIT:
            raise KilledDuringSetUpError(stop)
        if stop.signal == signal.SIGTRAP:
            return ptrace.general_registers(tid)
        ptrace.resume(stop, stop.signal)
