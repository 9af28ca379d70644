"""What to do about a secret in each kind of place."""

import re

from zeroize_rewrite._reports.search import BlockOrigin, PlaceKind

_RUN = "`zeroize-rewrite app PROGRAM -o DIR`, then start it with DIR/run"
_OWN_CODE = "If it stays, the program's own code left it, and must clear it"
_REMEDIES: dict[PlaceKind, str] = {
    "register": f"Harden the libraries: {_RUN}. {_OWN_CODE}.",
    "dead stack": f"Harden the libraries: {_RUN}. {_OWN_CODE}.",
    "stack": f"Harden the libraries: {_RUN}. {_OWN_CODE}.",
    "live stack": "A running function holds it and must clear it with explicit_bzero, unless its frame only covers "
    f"what an earlier call left. For that: {_RUN}.",
    "arguments": "Pass the secret through a file or a pipe, not as an argument or in the environment.",
    "live heap": "The block is still in use. Release the object that holds it, or clear it with explicit_bzero.",
    "freed heap": f"Wipe each block when it is freed: {_RUN}.",
    "heap": f"If the block was freed, have it wiped: {_RUN}. If not, release or clear it.",
    "file data": "A global variable or a constant holds it. The code of that file must clear it or do without it.",
    "mapped file": "The file is still mapped. Unmap it after use.",
    "shared memory": "Clear it before it is unmapped; other processes may see it too.",
    "anonymous memory": "The program, or an allocator other than glibc's, manages this memory. For freed blocks and "
    f"Python's objects: {_RUN}. Otherwise the program must clear it.",
    "dump": "A raw dump does not tell who holds it. Search the process itself, with --pid, to learn the place.",
}
_UNHARDENED = (
    "It ran under `run`, so code that is not hardened left it. Harden that file too, with --add, or with --entry for "
    "a function of it; or have that code clear it."
)
_OWN_ALLOCATOR = "It ran under `run`, whose wipe does not see an allocator inside the program"
_UNDER_RUN: dict[PlaceKind, str] = {
    "register": _UNHARDENED,
    "dead stack": _UNHARDENED,
    "stack": _UNHARDENED,
    "live stack": "A running function holds it and must clear it with explicit_bzero, unless its frame only covers "
    "what code that is not hardened left. For that, harden that file too, with --add.",
    "freed heap": "It ran under `run`, so the block was freed in a way that the wipe does not see, or written after "
    "it was freed. Clear it with explicit_bzero before it is freed.",
    "heap": f"{_OWN_ALLOCATOR}. Release or clear the block if it is in use, or clear it before it is freed.",
    "anonymous memory": f"{_OWN_ALLOCATOR}. The code that manages this memory must clear it.",
}
_RESULT_REGISTER = re.compile(r"rax|rdx|[xyz]mm[01]|(st|mm)[0-7]")  # an empty x87 stack may have its top anywhere
_KEPT_RESULT = (
    "A hardened library keeps this register where it may hold a result, and its report lists it as kept. Install the "
    "library's headers, or give --header FILE or --returns scalar, and harden it again."
)


def remedy(place: PlaceKind, origin: BlockOrigin | None, is_under_run: bool, register: str | None = None) -> str:
    # The block's present owner may have inherited the bytes from a freed block.
    if place == "live heap" and origin and origin.freed_by is not None:
        place = "freed heap"
    general = (_REMEDIES | _UNDER_RUN if is_under_run else _REMEDIES)[place]
    return f"{_KEPT_RESULT} Otherwise: {general}" if register and _RESULT_REGISTER.fullmatch(register) else general
