"""The errors that end a run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zeroize_analysis.errors import BinaryError
from zeroize_patches.errors import EncodingError


class ZeroizeError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(ZeroizeError):
    """Bad usage or input. The message is one line that names the cause and the way on."""


class VerificationError(ZeroizeError):
    """The hardened code broke the contract."""


@contextmanager
def collector_restored() -> Iterator[None]:
    """For code that turns the garbage collector off."""
    was_enabled = gc.isenabled()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def translated(path: Path) -> Iterator[None]:
    """Errors of the other two packages become this one's."""
    with collector_restored():
        gc.disable()  # the facts are millions of small objects, which it would scan again and again
        try:
            yield
        except BinaryError as error:
            raise InputError(f"{path}: {error}") from None
        except EncodingError as error:
            raise VerificationError(f"{path}: {error}") from None
