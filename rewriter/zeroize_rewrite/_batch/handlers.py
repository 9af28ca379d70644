"""Tells whether a file may install a signal handler behind the C library's back, where `run` would not see it."""

import re

from zeroize_rewrite._system.linking import LinkedFile

# The number of rt_sigaction is moved to eax or rax, and a `syscall` instruction follows closely.
_RAW_SIGACTION = re.compile(rb"\x0d\0\0\0(?<=[\xb8\xc0]....).{0,48}\x0f\x05", re.DOTALL)


def may_hide_handlers(file: LinkedFile) -> bool:
    if not file.defines.isdisjoint(("__libc_start_main", "_rtld_global")):  # the C library and its loader
        return False
    content = file.path.read_bytes()
    return any(_RAW_SIGACTION.search(content, start, end) for start, end in file.code)
