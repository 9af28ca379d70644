"""Counts the samples' secret in the memory of a program that has done its work."""

import os
import struct
import subprocess
from contextlib import contextmanager

SECRET = struct.pack("<Q", 0x5EC2E7D1C0DEF00D) * 2


@contextmanager
def waiting(*command, env=None):
    """The program prints "done" and waits for its input to end. It must then exit with 0, and with nothing to say."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*map(str, command)], env=os.environ | (env or {}), **pipes) as process:
        try:
            line = process.stdout.readline()
            assert line == b"done\n", (line, process.wait(10), process.stderr.read())
            yield process
            assert (process.communicate(timeout=30), process.returncode) == ((b"", b""), 0)
        finally:
            process.kill()


def secrets_left(*command, env=None):
    with waiting(*command, env=env) as process, open(f"/proc/{process.pid}/mem", "rb", 0) as memory:
        with open(f"/proc/{process.pid}/maps", "rb") as maps:
            areas = [[int(end, 16) for end in line.split()[0].split(b"-")] for line in maps if b" rw" in line]
        # An allocator's reserve can be huge, and is used from its start.
        return sum(os.pread(memory.fileno(), min(end - start, 32 << 20), start).count(SECRET) for start, end in areas)
