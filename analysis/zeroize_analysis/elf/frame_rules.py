"""One function's unwind record in full, for replacing it: its rules as they are stored, and what they say."""

import io
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, NamedTuple

from elftools.common.exceptions import DWARFError, ELFError
from elftools.dwarf.callframe import CallFrameInfo
from elftools.dwarf.structs import DWARFStructs

from .image import Image
from .unwind import FrameDescription

_REGISTERS = {3: "rbx", 6: "rbp", 7: "rsp", 12: "r12", 13: "r13", 14: "r14", 15: "r15"}
_RETURN_ADDRESS, _ARGUMENTS_SIZE = 16, 0x2E
_RELATIVE, _INDIRECT = 0x1B, 0x80
# Code alignment 1, data alignment -8, return address in column 16: what every x86-64 toolchain writes.
_FACTORS = b"\x01\x78\x10"


class CallerPlace(NamedTuple):
    """The caller's rsp is `base + offset`, and its registers lie at these distances from there."""

    base: str
    offset: int
    saved: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class FrameRules:
    program: bytes  # with its CIE's part first
    personality: int | None  # the routine, or the cell that holds it
    is_indirect: bool
    lsda: int | None
    rows: list[dict[Any, Any]]

    def caller_at(self, address: int) -> CallerPlace | None:
        """Gives None where the rules are expressions, or name a register that a landing pad does not get."""
        row = self.rows[bisect_right(self.rows, address, key=lambda row: row["pc"]) - 1]
        rules = {number: rule for number, rule in row.items() if isinstance(number, int) and rule.type != "SAME_VALUE"}
        back = rules.pop(_RETURN_ADDRESS, None)
        is_plain = all(number in _REGISTERS and rule.type == "OFFSET" for number, rule in rules.items())
        if not is_plain or row["cfa"].reg not in _REGISTERS or back is None or (back.type, back.arg) != ("OFFSET", -8):
            return None
        saved = tuple((_REGISTERS[number], rule.arg) for number, rule in sorted(rules.items()))
        return CallerPlace(_REGISTERS[row["cfa"].reg], row["cfa"].offset, saved)


def read_frame_rules(image: Image, frame: FrameDescription) -> FrameRules | None:
    """Gives None for a record in any but the usual encoding."""
    size, distance = image.unpack("<II", frame.record)
    common_at = frame.record + 4 - distance
    common, own = image.read(common_at, 4 + image.unpack("<I", common_at)[0]), image.read(frame.record, 4 + size)
    augmentation = common[9:].partition(b"\0")[0]
    at = 10 + len(augmentation)
    if augmentation not in (b"zR", b"zPR", b"zPLR") or common[at : at + 3] != _FACTORS:
        return None
    encodings, start = common[at + 4 : at + 4 + common[at + 3]], at + 4 + common[at + 3]
    personality = None
    if b"P" in augmentation:
        personality = common_at + at + 5 + int.from_bytes(encodings[1:5], "little", signed=True)
        if encodings[0] & ~_INDIRECT != _RELATIVE:
            return None
    if set(encodings[5:] if personality else encodings) != {_RELATIVE}:
        return None
    to_lsda = int.from_bytes(own[17 : 17 + own[16]], "little", signed=True)
    # The two records alone, so that pyelftools does not read the whole section.
    pair = common + own[:4] + (len(common) + 4).to_bytes(4, "little") + own[8:]
    structs = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
    try:
        reader = CallFrameInfo(io.BytesIO(pair), len(pair), frame.record - len(common), structs, for_eh_frame=True)
        entry: Any = reader.get_entries()[1]
        # pyelftools reads this instruction but cannot apply it, and it says nothing of the caller.
        entry.instructions = [each for each in entry.instructions if each.opcode != _ARGUMENTS_SIZE]
        rows = entry.get_decoded().table
    except (DWARFError, ELFError, AssertionError, IndexError, ValueError):
        return None
    return FrameRules(
        program=common[start:] + own[17 + own[16] :],
        personality=personality,
        is_indirect=personality is not None and bool(encodings[0] & _INDIRECT),
        lsda=frame.record + 17 + to_lsda if to_lsda else None,
        rows=rows,
    )
