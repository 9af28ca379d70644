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
def translated(path: Path) -> Iterator[None]:
    """Errors of the other two packages become this one's."""
    # The facts are millions of small objects without cycles, which the collector would scan again and again.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    except BinaryError as error:
        raise InputError(f"{path}: {error}") from None
    except EncodingError as error:
        raise VerificationError(f"{path}: {error}") from None
    finally:
        if was_enabled:
            gc.enable()
