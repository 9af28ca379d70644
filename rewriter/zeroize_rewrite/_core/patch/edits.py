"""Changes to bytes that the library already has: queued, checked for conflict, then made by LIEF."""

from collections.abc import Callable
from typing import NamedTuple

import lief

from zeroize_rewrite._errors import InputError


class Edit(NamedTuple):
    content: bytes
    purpose: str


class Edits:
    def __init__(self) -> None:
        self.queued: dict[int, Edit] = {}

    def put(self, address: int, content: bytes, purpose: str) -> None:
        if self.queued.setdefault(address, Edit(content, purpose)).content != content:
            raise _conflict(address)

    def apply(self, data: bytearray, moved: Callable[[int], int]) -> bytes:
        """`moved` follows a relocation record to where its table now is."""
        lief.logging.disable()
        config = lief.ELF.ParserConfig()
        for part in ("relocations", "dyn_symbols", "symtab_symbols", "symbol_versions", "notes", "overlay"):
            setattr(config, f"parse_{part}", False)
        binary = lief.ELF.parse(bytes(data), config)
        if binary is None:
            raise InputError("LIEF cannot read the library; check it with eu-elflint")
        end = 0
        for address, (content, _) in sorted(
            (moved(a) if e.purpose == "relocation" else a, e) for a, e in self.queued.items()
        ):
            if address < end:
                raise _conflict(address)
            binary.patch_address(address, list(content), lief.Binary.VA_TYPES.VA)
            end = address + len(content)
        # LIEF's own writer would rebuild the version tables, so only the segments' bytes are taken from it.
        for segment in binary.segments:
            if segment.type == lief.ELF.Segment.TYPE.LOAD:
                data[segment.file_offset : segment.file_offset + len(segment.content)] = segment.content
        return bytes(data)


def _conflict(address: int) -> InputError:
    return InputError(
        f"instructions overlap at {address:#x}, so the code cannot be patched; is it obfuscated or corrupt?"
    )
