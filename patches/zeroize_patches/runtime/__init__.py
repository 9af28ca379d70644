"""Run-time code in freestanding C. It is compiled with the wheel, so its users need no compiler."""

import shlex
import sys

from . import build


class NotBuiltError(Exception):
    """A checkout has no binary of its present sources."""


def binary(name: str) -> bytes:
    try:
        return build.binary_path(name).read_bytes()
    except FileNotFoundError:
        command = shlex.join([sys.executable, build.__file__])
        raise NotBuiltError(f"the {name} is not compiled, or its source has changed since; run: {command}") from None
