"""Tells which system calls a file may make behind the C library's back, where `run` would not see them."""

import re
from enum import IntEnum

from zeroize_rewrite._system.linking import LinkedFile


class SystemCall(IntEnum):
    SIGACTION = 13
    CLONE = 56
    EXECVE = 59
    FUTEX = 202
    EXECVEAT = 322
    CLONE3 = 435


# The number is moved to eax or rax, and a `syscall` instruction follows closely.
_SYSCALL, _MOST_BETWEEN = re.compile(rb"\x0f\x05"), 48
_MOVE_SIZE = 5
_MOVES = {bytes([opcode]) + call.to_bytes(4, "little"): call for call in SystemCall for opcode in (0xB8, 0xC0)}
_ANY_MOVE = re.compile(b"|".join(map(re.escape, _MOVES)))


def raw_system_calls(file: LinkedFile) -> set[SystemCall]:
    if not file.defines.isdisjoint(("__libc_start_main", "_rtld_global")):  # the C library and its loader
        return set()
    content = file.path.read_bytes()
    sites = (found.start() for start, end in file.code for found in _SYSCALL.finditer(content, start, end))
    return {_MOVES[move] for at in sites for move in _ANY_MOVE.findall(content, at - _MOST_BETWEEN - _MOVE_SIZE, at)}
