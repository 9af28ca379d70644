"""Starts a command under ptrace, from a process that has never held the secrets."""

import contextlib
import marshal
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from zeroize_rewrite._errors import InputError

from . import ptrace

# A fork of this process would hold the secrets until its exec. So a new interpreter waits to be traced, restores the
# two signals that Python ignores, and execs the command. The command's environment arrives over the socket, because
# it may tell the loader to substitute a library that the interpreter uses too.
_STARTER = """
import _signal, marshal, os, sys
channel = int(sys.argv[1])
try:
    os.set_inheritable(channel, False)
    for number in _signal.SIGPIPE, _signal.SIGXFSZ:
        _signal.signal(number, _signal.SIG_DFL)
    os.write(channel, b".")
    environment, blocked = marshal.load(open(channel, "rb", closefd=False))
    _signal.pthread_sigmask(_signal.SIG_SETMASK, blocked)
    os.execve(sys.argv[2], sys.argv[3:], environment)
except OSError as error:
    os.write(channel, error.strerror.encode())
finally:
    os._exit(1)
"""
_LONGEST_MESSAGE = 1024


def check_command(command: Sequence[Path | str]) -> None:
    if isinstance(command, str) or not command:
        raise InputError("the command must be a list: the program, then its arguments")


def find_program(name: Path | str, environment: Mapping[str, str]) -> str:
    if (program := shutil.which(os.fspath(name), path=environment.get("PATH"))) is None:
        raise InputError(f"{name}: no such program, or it is not executable")
    return program


@contextlib.contextmanager
def launched(
    command: Sequence[Path | str],
    environment: Mapping[str, str],
    trace_options: int,
    if_untraceable: str,
    blocked_signals: Collection[int] | None = None,
    stdin: int | None = None,
) -> Iterator[int]:
    """Gives the id of a traced process that is about to exec the command. If the exec fails, leaving the block raises.

    `if_untraceable` is the advice to give where ptrace is forbidden. The signal mask is this thread's by default.
    """
    program = find_program(command[0], environment)
    if blocked_signals is None:
        blocked_signals = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    variables = {os.fsencode(name): os.fsencode(value) for name, value in environment.items() if name}
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            words = [sys.executable, "-I", "-S", "-c", _STARTER, str(theirs.fileno()), program, *map(str, command)]
            try:
                # This is a vfork. posix_spawn would do too, but glibc's leaves two signals ignored in the child.
                starter = subprocess.Popen(words, stdin=stdin, pass_fds=[theirs.fileno(), *inherited_descriptors()])
            except (OSError, ValueError) as error:
                raise InputError(f"{command[0]}: cannot run it: {error}") from None
        try:
            ours.recv(1)
            ptrace.request(ptrace.SEIZE, starter.pid, trace_options)
        except OSError as error:
            ours.close()
            starter.wait()
            raise InputError(f"{command[0]}: cannot trace it: {error.strerror}; {if_untraceable}") from None
        ours.sendall(marshal.dumps((variables, [*map(int, blocked_signals)])))
        starter.returncode = 0  # the tracer waits for it from here on
        yield starter.pid
        with contextlib.suppress(BlockingIOError, ConnectionResetError):
            if refusal := ours.recv(_LONGEST_MESSAGE, socket.MSG_DONTWAIT):
                raise InputError(f"{command[0]}: cannot run it: {refusal.decode()}")


def inherited_descriptors() -> Iterator[int]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            if os.get_inheritable(descriptor):
                yield descriptor
