"""What .eh_frame says about functions: where they lie, how deep their frames are, where exceptions land."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from zeroize_analysis.errors import CorruptError

from .image import Image
from .structures import PT

_RSP = 7
_OMIT = 0xFF
_ADDRESS = attrgetter("address")
_FIXED = {0: (8, False), 2: (2, False), 3: (4, False), 4: (8, False), 10: (2, True), 11: (4, True), 12: (8, True)}
# Operands of the call-frame instructions that do not move the frame: u is a LEB128, b a block.
_SKIPPED = {0: "", 5: "uu", 6: "u", 7: "u", 8: "u", 9: "uu", 16: "ub", 17: "uu", 20: "uu", 21: "uu", 22: "ub", 47: "uu"}


class FrameRow(NamedTuple):
    address: int
    depth: int | None  # of rsp below the caller's frame; None where another register holds the frame
    pushed_arguments: int  # popped by the unwinder before a landing pad runs


class LandingRange(NamedTuple):
    start: int
    end: int
    landing_pad: int


@dataclass(frozen=True, slots=True)
class FrameDescription:
    start: int
    end: int
    record: int  # address of the FDE
    rows: tuple[FrameRow, ...]
    landing_ranges: tuple[LandingRange, ...]

    def row(self, address: int) -> FrameRow:
        return self.rows[bisect_right(self.rows, address, key=_ADDRESS) - 1]


class _Cie(NamedTuple):
    augmented: bool
    pointer_encoding: int
    lsda_encoding: int
    code_factor: int
    data_factor: int
    program: bytes


class _Reader:
    def __init__(self, data: bytes, address: int) -> None:
        self.data, self.address, self.at = data, address, 0

    def byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def take(self, size: int) -> bytes:
        self.at += size
        return self.data[self.at - size : self.at]

    def leb(self, signed: bool = False) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value - (128 << shift) if signed and byte & 64 else value
        raise ValueError("endless number")

    def pointer(self, encoding: int, data_base: int = 0) -> int:
        here = self.address + self.at
        if encoding & 7 == 1:
            value = self.leb(signed=bool(encoding & 8))
        else:
            size, signed = _FIXED[encoding & 15]
            value = int.from_bytes(self.take(size), "little", signed=signed)
        return value and value + {0: 0, 0x10: here, 0x30: data_base}[encoding & 0x70]


class _FrameReader:
    def __init__(self, image: Image) -> None:
        self._image = image
        self._cies: dict[int, _Cie] = {}
        self.section = 0  # address of .eh_frame

    def _records(self) -> list[int]:
        """The addresses of the FDEs, in the order of their code."""
        segment = self._image.segment(PT.EH_FRAME)
        if segment is None or not segment.size:  # musl-gcc links without a search table
            section = self._image.section(".eh_frame")
            self.section = section.address if section else 0
            return self._listed() if self.section else []
        header = _Reader(self._image.read(segment.address, segment.size), segment.address)
        _, section_encoding, count_encoding, table_encoding = header.take(4)
        self.section = header.pointer(section_encoding, segment.address)
        if count_encoding != _OMIT:
            count = header.pointer(count_encoding)
            if count > segment.size:
                raise ValueError("more entries than bytes")
            return [header.pointer(table_encoding, segment.address) for _ in range(2 * count)][1::2]
        return self._listed()

    def _listed(self) -> list[int]:
        records, at = [], self.section
        while len(head := self._image.rest(at, 8)) == 8 and any(head[:4]):
            if any(head[4:]):  # or else it is a CIE
                records.append(at)
            at += 4 + int.from_bytes(head[:4], "little")
        return sorted(records, key=lambda record: self._frame(record).start)

    def _body(self, address: int) -> _Reader:
        return _Reader(self._image.read(address + 4, self._image.unpack("<I", address)[0]), address + 4)

    def _cie(self, address: int) -> _Cie:
        body = self._body(address)
        body.take(5)
        augmentation = body.take(body.data.index(0, body.at) + 1 - body.at)
        code_factor, data_factor, _ = body.leb(), body.leb(signed=True), body.leb()
        encodings = {"R": 0, "L": _OMIT}
        if augmented := augmentation.startswith(b"z"):
            size = body.leb()
            extra = _Reader(body.take(size), 0)
            for letter in map(chr, augmentation):
                if letter in encodings:
                    encodings[letter] = extra.byte()
                elif letter == "P":
                    extra.pointer(extra.byte() & 15)
        return _Cie(augmented, encodings["R"], encodings["L"], code_factor, data_factor, body.data[body.at :])

    def _frame(self, record: int) -> FrameDescription:
        body = self._body(record)
        cie_address = record + 4 - body.pointer(3)
        if cie_address not in self._cies:
            self._cies[cie_address] = self._cie(cie_address)
        cie = self._cies[cie_address]
        start = body.pointer(cie.pointer_encoding)
        end = start + body.pointer(cie.pointer_encoding & 15)
        lsda = 0
        if cie.augmented and (size := body.leb()):
            after = body.at + size
            lsda = body.pointer(cie.lsda_encoding) if cie.lsda_encoding != _OMIT else 0
            body.at = after
        rows = _rows(_Reader(cie.program + body.data[body.at :], 0), cie, start)
        return FrameDescription(start, end, record, rows, self._landing_ranges(lsda, start) if lsda else ())

    def _landing_ranges(self, lsda: int, start: int) -> tuple[LandingRange, ...]:
        header = _Reader(self._image.rest(lsda, 40), lsda)
        pad_base = start if (encoding := header.byte()) == _OMIT else header.pointer(encoding)
        if header.byte() != _OMIT:
            header.leb()
        encoding, size = header.byte(), header.leb()
        table, sites = _Reader(self._image.read(lsda + header.at, size), 0), []
        while table.at < size:
            offset, length, pad = (table.pointer(encoding) for _ in range(3))
            table.leb()
            if pad:
                sites.append(LandingRange(start + offset, start + offset + length, pad_base + pad))
        return tuple(sites)


class UnwindTables(_FrameReader):
    """The FDEs that the run-time unwinder can find."""

    def __init__(self, image: Image) -> None:
        super().__init__(image)
        with _as_corruption():
            self.all = sorted(map(self._frame, self._records()), key=lambda frame: frame.start)
        places = (self.section, self.all[0].start, self.all[-1].start) if self.all else ()
        if not all(0 <= place <= image.end for place in places):
            raise CorruptError("the unwind tables describe code outside the file")
        self._starts = [frame.start for frame in self.all]

    def at(self, address: int) -> FrameDescription | None:
        index = bisect_right(self._starts, address) - 1
        return self.all[index] if index >= 0 and address < self.all[index].end else None


class LazyUnwindTables(_FrameReader):
    """For a few lookups in a large file. It reads only the FDEs that a binary search meets."""

    def __init__(self, image: Image) -> None:
        super().__init__(image)
        with _as_corruption():
            self._sorted = self._records()

    def at(self, address: int) -> FrameDescription | None:
        with _as_corruption():
            index = bisect_right(self._sorted, address, key=lambda record: self._frame(record).start) - 1
            return frame if index >= 0 and address < (frame := self._frame(self._sorted[index])).end else None


@contextmanager
def _as_corruption() -> Iterator[None]:
    try:
        yield
    except (IndexError, KeyError, ValueError) as error:
        raise CorruptError("the unwind tables cannot be read") from error


def _rows(program: _Reader, cie: _Cie, address: int) -> tuple[FrameRow, ...]:
    register, offset, pushed = _RSP, 8, 0
    remembered: list[tuple[int, int]] = []
    rows = []
    while program.at < len(program.data):
        code = program.byte()
        if code >> 6 == 1 or code in (2, 3, 4):
            rows.append(FrameRow(address, offset if register == _RSP else None, pushed))
            step = code & 63 if code >> 6 else int.from_bytes(program.take(1 << code - 2), "little")
            address += step * cie.code_factor
        elif code == 14:
            offset = program.leb()
        elif code >> 6 == 2:
            program.leb()
        elif code == 10:
            remembered.append((register, offset))
        elif code == 11:
            register, offset = remembered.pop() if remembered else (-1, 0)
        elif code == 12:
            register, offset = program.leb(), program.leb()
        elif code == 13:
            register = program.leb()
        elif code == 15:
            register = -1
            program.take(program.leb())
        elif code in (18, 19):
            register = program.leb() if code == 18 else register
            offset = program.leb(signed=True) * cie.data_factor
        elif code == 46:
            pushed = program.leb()
        elif code >> 6 == 0:
            for operand in _SKIPPED[code]:
                size = program.leb()
                program.take(size if operand == "b" else 0)
    return (*rows, FrameRow(address, offset if register == _RSP else None, pushed))
