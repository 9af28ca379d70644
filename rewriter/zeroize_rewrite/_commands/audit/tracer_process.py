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

from .interception import GuardedCopy
from .tracer import AuditTracer, CommandRun

_IF_UNTRACEABLE = "--no-trace does without, and never says clean"
# These signals go to the whole process group, and are meant for the command.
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


def _start(connection: Connection) -> Collection[int]:
    """Blocks Ctrl-C in the tracer, whose imports it would end with a traceback. Gives the former signal mask."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        words = [sys.executable, "-P", "-m", __name__, str(connection.fileno())]
        tracer = subprocess.Popen(words, pass_fds=[connection.fileno(), *inherited_descriptors()])
        threading.Thread(target=tracer.wait, daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return blocked


def _main(connection: Connection) -> None:
    os.set_inheritable(connection.fileno(), False)
    inherited = list(inherited_descriptors())
    command, environment, blocked, copies = connection.recv()
    tracer = AuditTracer(copies)
    answer: CommandRun | InputError = tracer.run
    try:
        with launched(command, environment, ptrace.FOLLOW_DESCENDANTS, _IF_UNTRACEABLE, blocked) as pid:
            for number in _IGNORED:
                signal.signal(number, signal.SIG_IGN)
            for descriptor in inherited:  # whoever reads the command's output waits for all that hold it
                os.close(descriptor)
            try:
                connection.send(pid)
            except ConnectionError:  # the audit was interrupted, and the command has not got past its exec
                os.kill(pid, signal.SIGKILL)
            tracer.serve(until=pid)
    except InputError as error:
        answer = error
    with contextlib.suppress(ConnectionError):  # the audit was interrupted
        connection.send(answer)
    tracer.serve(until=None)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the audit was interrupted
        _main(Connection(int(sys.argv[1])))
