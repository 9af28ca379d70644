"""What to do about a secret in each kind of place."""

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
}


def remedy(place: PlaceKind, origin: BlockOrigin | None) -> str:
    # The block's present owner may have inherited the bytes from a freed block.
    if place == "live heap" and origin and origin.freed_by is not None:
        return _REMEDIES["freed heap"]
    return _REMEDIES[place]
