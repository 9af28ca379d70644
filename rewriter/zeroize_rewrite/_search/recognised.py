"""A key that was not given, and how a report names one."""

import hashlib
import hmac
import os
from typing import NamedTuple

from .forms import is_text

_FINGERPRINT_DIGITS = 16
_SHORTEST_UNGUESSABLE = 16  # bytes
_SALT = os.urandom(32)


class RecognisedKey(NamedTuple):
    """One copy of a key that its structure gave away."""

    kind: str
    key: bytes
    form: str
    start: int
    end: int


def fingerprint(key: bytes) -> str:
    """The start of its SHA-256. That would let anyone test guesses at a password, which so gets a salt."""
    is_guessable = len(key) < _SHORTEST_UNGUESSABLE or is_text(key)
    digest = hmac.digest(_SALT, key, "sha256") if is_guessable else hashlib.sha256(key).digest()
    return digest.hex()[:_FINGERPRINT_DIGITS]
