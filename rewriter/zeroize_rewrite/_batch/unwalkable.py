"""Tells whether a file may put something on a thread's stack that `run` cannot walk past, and so cannot wipe below."""

import re

from zeroize_rewrite._system.linking import LinkedFile

# rsp goes to rax, or to where rdi or rsi points. Soon after, it is loaded from one of those two or through it.
_SWITCH = re.compile(
    rb"\x48\x89(?:[\xe0\x26\x27]|[\x66\x67].).{0,64}?\x48(?:\x89[\xf4\xfc]|\x8b[\x26\x27\x66\x67])", re.DOTALL
)
# How a JIT tells a debugger, or libgcc's unwinder, of its code.
_JIT_DESCRIPTOR, _JIT_FRAMES = "__jit_debug_descriptor", "__register_frame"


def switches_stacks(file: LinkedFile) -> bool:
    content = file.path.read_bytes()
    return any(_SWITCH.search(content, start, end) for start, end in file.code)


def lacks_unwind_tables(file: LinkedFile) -> bool:
    """For its own code, or for the code that it generates. A file that imports nothing does not wait."""
    is_jit = _JIT_DESCRIPTOR in file.defines or _JIT_FRAMES in file.imports
    return is_jit or (bool(file.imports) and not file.has_unwind_index)
