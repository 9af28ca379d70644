"""The C that judges a call under audit, against a model in Python."""

import ctypes
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.runtime_c import assert_in_c, compile_c
from zeroize_patches.x86_64.audit import layout
from zeroize_patches.x86_64.audit.layout import BLOCK, EDGE, PAINT, SNAPSHOT_BYTES, Find, Row, Secret, Tally, Thread

LENGTH = 2048
SECRET = bytes(range(1, 17))
WORDS = [SECRET[at : at + 4] for at in range(0, len(SECRET), 4)]
SCRAPS = st.sampled_from([SECRET, SECRET[4:12], WORDS[0][::-1], b"\0" * 9, b"\xff", bytes([PAINT, 0, 7])])


def scattered(size):
    return st.lists(st.tuples(st.integers(0, size - len(SECRET)), SCRAPS), max_size=4)


def with_scraps(background, scraps):
    content = bytearray(background)
    for at, scrap in scraps:
        content[at : at + len(scrap)] = scrap
    return bytes(content)


class Block:
    """Zeroed memory that starts on a page."""

    def __init__(self, size):
        self._buffer = ctypes.create_string_buffer(size + 4096)
        self.address = ctypes.addressof(self._buffer) + -ctypes.addressof(self._buffer) % 4096

    def at(self, offset=0):
        return ctypes.c_void_p(self.address + offset)

    def write(self, offset, content):
        ctypes.memmove(self.at(offset), content, len(content))

    def read(self, offset, size):
        return ctypes.string_at(self.at(offset), size)

    def number(self, offset, size=8):
        return int.from_bytes(self.read(offset, size), "little")


@pytest.fixture(scope="module")
def c(tmp_path_factory):
    path = tmp_path_factory.mktemp("audit") / "logic.so"
    return ctypes.CDLL(str(compile_c(path, ["audit/compare.c"], "-shared", "-fPIC")))


def judge(c, left=bytes([PAINT]) * LENGTH, before=bytes(SNAPSHOT_BYTES), after=bytes(SNAPSHOT_BYTES), judged=0):
    tally, row, thread, stack = Block(Tally.ROWS), Block(Row.SIZE), Block(Thread.SIZE), Block(LENGTH)
    tally.write(Tally.SECRET_COUNT, b"\1")
    tally.write(Tally.SECRETS, struct.pack("<QQ", len(SECRET), len(WORDS)) + SECRET)
    tally.write(Tally.SECRETS + Secret.BYTES, SECRET)
    row.write(Row.JUDGED, judged.to_bytes(SNAPSHOT_BYTES // 8, "little"))
    thread.write(Thread.LENGTH, struct.pack("<Q", LENGTH))
    thread.write(Thread.BEFORE, before)
    thread.write(Thread.AFTER, after)
    stack.write(0, left)
    c.compare(tally.at(), row.at(), thread.at(), stack.at(LENGTH))
    assert row.number(Row.RETURNED) == 1
    return row


def bits(numbers):
    return sum(1 << number for number in set(numbers))


def test_both_languages_have_one_layout():
    renamed = {"WHOLE": "is_whole", "BUSY": "is_busy"}
    values = {name: getattr(layout, name) for name in ("PAINT", "BLOCK", "MAP_BLOCKS", "EDGE", "SNAPSHOT_BYTES")}
    for kind in (Tally, Secret, Row, Find, Thread):
        name, fields = f"struct {kind.__name__.lower()}", {n: at for n, at in kind.__members__.items() if n != "ROWS"}
        if size := fields.pop("SIZE", None):
            values[f"sizeof({name})"] = size
        values |= {f"offsetof({name}, {renamed.get(field, field.lower())})": at for field, at in fields.items()}
    assert_in_c("audit/layout.h", values)


@given(scattered(LENGTH - 8))
def test_what_is_left_on_the_stack(c, scraps):
    left = with_scraps(bytes([PAINT]) * LENGTH, scraps)
    row = judge(c, left[:-8] + b"returnto")
    changed = [LENGTH - at for at, byte in enumerate(left) if byte != PAINT]
    residue = [depth for depth in changed if left[-depth]]
    assert (row.number(Row.STACK_BYTES), row.number(Row.DIRTY_CALLS)) == (len(residue), bool(residue))
    assert row.number(Row.DEPTH) == max(changed, default=8)
    assert row.number(Row.TOO_DEEP) == (max(changed, default=8) + EDGE > LENGTH)
    assert row.number(Row.MAP) == bits((depth - 1) // BLOCK for depth in residue)
    found = [LENGTH - left.index(form) for word in WORDS for form in (word, word[::-1]) if form in left]
    assert row.number(Row.FINDS + Find.WORDS) == sum(word in left or word[::-1] in left for word in WORDS)
    assert row.number(Row.FINDS + Find.DEPTH) == max(found, default=0)
    assert row.number(Row.FINDS + Find.WHOLE, 1) == (SECRET in left)


@given(scattered(SNAPSHOT_BYTES), scattered(SNAPSHOT_BYTES), st.sampled_from([0, (1 << SNAPSHOT_BYTES) - 1]))
def test_what_is_left_in_the_registers(c, old, new, judged):
    before = with_scraps(bytes(SNAPSHOT_BYTES), old)
    after = with_scraps(before, new)
    row = judge(c, before=before, after=after, judged=judged)
    left = bits(at for at in range(SNAPSHOT_BYTES) if after[at] not in (0, before[at]))
    changed = {at // 4: after[at : at + 4] for at in range(0, len(after), 4) if after[at : at + 4] != before[at:][:4]}
    places = bits(number for number, word in changed.items() if word in WORDS or word[::-1] in WORDS)
    assert row.number(Row.LEFT, SNAPSHOT_BYTES // 8) == left
    assert row.number(Row.FINDS + Find.REGISTERS, Find.SIZE - Find.REGISTERS) == places
    assert row.number(Row.DIRTY_CALLS) == bool(left & judged or places)


@given(scattered(LENGTH))
def test_the_stack_is_put_back_where_it_is_still_paint(c, scraps):
    left, saved = with_scraps(bytes([PAINT]) * LENGTH, scraps), bytes(range(256)) * (LENGTH // 256)
    thread, stack = Block(Thread.SIZE + LENGTH), Block(LENGTH)
    thread.write(Thread.LENGTH, struct.pack("<Q", LENGTH))
    thread.write(Thread.SIZE, saved)
    stack.write(0, left)
    c.put_back_stack(thread.at(), stack.at(LENGTH), ctypes.c_size_t(160))
    merged = bytes(old if new == PAINT else new for old, new in zip(saved, left, strict=True))
    assert stack.read(0, LENGTH) == merged[:-160] + left[-160:]
