"""The process that starts the audited command and traces it, to catch the faults of guarded code.

It is a process of its own because it must outlive the audit when the command leaves a daemon behind.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._system import ptrace
from zeroize_rewrite._system.launch import inherited_descriptors, launched

from .entrances import GuardedCopy
from .follower import CommandRun, Follower

_IF_UNTRACEABLE = "--no-trace does without, and never says clean"
# They go to the whole group, and are meant for the command.
_IGNORED = (
    signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2,
    signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU,
)  # fmt: skip


def run_traced(command: Sequence[str], environment: Mapping[str, str], copies: Sequence[GuardedCopy]) -> CommandRun:
    ours, theirs = Pipe()
    with ours:
        with theirs:
            blocked = _start(theirs)
        answer = None
        try:
            ours.send((command, environment, blocked, copies))
            answer = ours.recv()  # the command's process id, and at its end what was seen
            if isinstance(answer, int):
                answer = ours.recv()
        except (EOFError, ConnectionError):
            raise InputError(f"{command[0]}: the process that traced it was ended, so the audit is lost") from None
        finally:
            if isinstance(answer, int):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(answer, signal.SIGKILL)
    if isinstance(answer, InputError):
        raise answer
    assert isinstance(answer, CommandRun)
    return answer


def _start(line: Connection) -> Collection[int]:
    """With Ctrl-C held back, which would end its imports with a traceback. Gives the signals that were blocked."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        words = [sys.executable, "-P", "-m", __name__, str(line.fileno())]
        sentry = subprocess.Popen(words, pass_fds=[line.fileno(), *inherited_descriptors()])
        threading.Thread(target=sentry.wait, daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return blocked


def _main(line: Connection) -> None:
    os.set_inheritable(line.fileno(), False)
    inherited = list(inherited_descriptors())
    command, environment, blocked, copies = line.recv()
    follower = Follower(copies)
    answer: CommandRun | InputError = follower.run
    try:
        with launched(command, environment, ptrace.FOLLOW_DESCENDANTS, _IF_UNTRACEABLE, blocked) as pid:
            for number in _IGNORED:
                signal.signal(number, signal.SIG_IGN)
            for descriptor in inherited:  # whoever reads the command's output waits for all that hold it
                os.close(descriptor)
            try:
                line.send(pid)
            except ConnectionError:  # the audit was interrupted, and the command has not got past its exec
                os.kill(pid, signal.SIGKILL)
            follower.serve(until=pid)
    except InputError as error:
        answer = error
    with contextlib.suppress(ConnectionError):  # the audit was interrupted
        line.send(answer)
    follower.serve(until=None)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the audit was interrupted
        _main(Connection(int(sys.argv[1])))
