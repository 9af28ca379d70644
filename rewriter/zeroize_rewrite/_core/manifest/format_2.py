"""Migrates a manifest in format 2, which has two fields that format 3 lacks."""

from dataclasses import replace

from . import format_3
from .model import Manifest

VERSION = 2
_HARDEN_AGAIN = (
    "it was hardened in format 2, in which a longjmp or a greenlet in a callback can leave a key on the stack;"
    " harden the stock file again"
)
# Positions in the stored tuples.
_FORGETS_OF_DOOR, _POINTER_JUMP_OF_MOVED, _MARK_OF_POINTER_JUMP = 2, 7, 3


def migrate(content: bytes) -> Manifest:
    parsed = format_3.parse(content)
    for _, door in parsed["doors"]:
        del door[_FORGETS_OF_DOOR]
    for moved in (moved for _, (steps, *_) in parsed["detours"] for moved in steps):
        if jump := moved[_POINTER_JUMP_OF_MOVED]:
            del jump[_MARK_OF_POINTER_JUMP]
    return replace(format_3.decode(parsed | {"version": format_3.VERSION}), outdated=_HARDEN_AGAIN)
