"""Starts a command under ptrace, from a process that has never held the secrets."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from zeroize_rewrite._errors import InputError

from . import ptrace

# A fork of this process would hold the secrets until its exec. So a new interpreter waits to be traced, and then
# execs the command with what Python's own start-up changed put back: two ignored signals, and the environment.
_GATE = """
import _signal, os, sys
line = int(sys.argv[1])
os.set_inheritable(line, False)
for number in _signal.SIGPIPE, _signal.SIGXFSZ:
    _signal.signal(number, _signal.SIG_DFL)
with open("/proc/self/environ", "rb") as file:
    environment = dict(pair.split(b"=", 1) for pair in file.read().split(b"\\0") if pair.find(b"=") > 0)
os.write(line, b".")
if os.read(line, 1):
    try:
        os.execve(sys.argv[2], sys.argv[3:], environment)
    except OSError as error:
        os.write(line, error.strerror.encode())
"""
_EVENTS = (ptrace.FORK, ptrace.VFORK, ptrace.CLONE, ptrace.EXEC, ptrace.EXIT)
_OPTIONS = sum(1 << event for event in _EVENTS) | ptrace.KILL_WITH_TRACER
_LONGEST_MESSAGE = 1024


@contextlib.contextmanager
def launched(command: Sequence[Path | str]) -> Iterator[int]:
    """The id of a traced process that is about to exec the command. If it could not, leaving the block says why."""
    if (program := shutil.which(command[0])) is None:
        raise InputError(f"{command[0]}: no such program, or it is not executable")
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            words = [sys.executable, "-I", "-S", "-c", _GATE, str(theirs.fileno()), program, *map(str, command)]
            try:
                # This is a vfork. posix_spawn would do too, but glibc's leaves two signals ignored in the child.
                gate = subprocess.Popen(words, env=os.environ, pass_fds=[theirs.fileno(), *inherited_descriptors()])
            except (OSError, ValueError) as error:
                raise InputError(f"{command[0]}: cannot run it: {error}") from None
        try:
            ours.recv(1)
            ptrace.request(ptrace.SEIZE, gate.pid, _OPTIONS)
        except OSError as error:
            ours.close()
            gate.wait()
            raise InputError(f"{command[0]}: cannot trace it: {error.strerror}; search a core file instead") from None
        ours.send(b".")
        gate.returncode = 0  # the tracer waits for it from here on
        yield gate.pid
        with contextlib.suppress(BlockingIOError, ConnectionResetError):
            if refusal := ours.recv(_LONGEST_MESSAGE, socket.MSG_DONTWAIT):
                raise InputError(f"{command[0]}: cannot run it: {refusal.decode()}")


def inherited_descriptors() -> Iterator[int]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            if os.get_inheritable(descriptor):
                yield descriptor
