"""Draws docs/before-after.svg from a native call to libsodium, stock and hardened: python -m tools.before_after"""

import ctypes
import hashlib
import mmap
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import keystone
from zeroize_rewrite import rewrite

OUTPUT = Path(__file__).parents[1] / "docs" / "before-after.svg"
FUNCTION, LENGTH = "crypto_stream_chacha20_xor", 600
KEY = hashlib.sha256(b"a key for the picture").digest()
KEY_WORDS = {KEY[at : at + 4] for at in range(0, len(KEY), 4)}
PAINT, STACK_SIZE = b"\xa5", 1 << 16
ROW_BYTES, CELL, TOP, LEFT, GAP = 128, 11, 68, 52, 32  # a cell is a word of 4 bytes
WIDTH = ROW_BYTES // 4 * CELL
COLOURS = {"part of the key": "#cc3d1f", "other data": "#e9b44c", "zero": "#bfe3d3", "not touched": "#e6e8eb"}


def dead_stack(path: str) -> bytes:
    """What lies below the return address after one call on a painted stack."""
    library = ctypes.CDLL(path)
    library.sodium_init()
    address = ctypes.cast(library[FUNCTION], ctypes.c_void_p).value
    source = f"push rbx; mov rbx, rsp; mov rsp, r9; movabs rax, {address:#x}; call rax; mov rsp, rbx; pop rbx; ret"
    code = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(bytes(keystone.Ks(keystone.KS_ARCH_X86, keystone.KS_MODE_64).asm(source)[0]))
    stack = mmap.mmap(-1, STACK_SIZE)
    start, bottom = (ctypes.addressof(ctypes.c_char.from_buffer(pages)) for pages in (code, stack))
    call = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 6)(start)
    for _ in range(2):  # the first call binds the imports
        stack[:] = PAINT * STACK_SIZE
        call(ctypes.create_string_buffer(LENGTH), bytes(LENGTH), LENGTH, bytes(8), KEY, bottom + STACK_SIZE)
    return stack[:-8]


def words(stack: bytes) -> list[bytes]:
    """From the caller downwards."""
    return [stack[end - 4 : end] for end in range(len(stack), 0, -4)]


def kind(word: bytes) -> str:
    if word in KEY_WORDS:
        return "part of the key"
    return {bytes(4): "zero", PAINT * 4: "not touched"}.get(word, "other data")


def panel(title: str, stack: bytes, rows: int, x: int) -> Iterator[str]:
    left, found = len(stack.translate(None, PAINT + b"\0")), len(KEY_WORDS.intersection(words(stack)))
    yield f'<text x="{x}" y="{TOP - 10}"><tspan font-weight="bold">{title}:</tspan> {left:,} bytes left,'
    yield f" with {found} of the key's {len(KEY_WORDS)} words</text>"
    kinds, across = [*map(kind, words(stack))], ROW_BYTES // 4
    for row in range(rows):
        at = x
        for name, run in groupby(kinds[row * across : (row + 1) * across]):
            width = len([*run]) * CELL
            yield f'<rect x="{at}" y="{TOP + row * CELL}" width="{width}" height="{CELL - 1}" fill="{COLOURS[name]}"/>'
            at += width


def draw(stock: bytes, hardened: bytes) -> str:
    rows = len(stock.lstrip(PAINT)) // ROW_BYTES + 3
    width, bottom = LEFT + 2 * WIDTH + GAP + 16, TOP + rows * CELL
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 40}" role="img"'
        ' font-family="sans-serif" font-size="12" fill="#1c2128">',
        '<rect width="100%" height="100%" rx="6" fill="white"/>',
        f'<text x="{LEFT}" y="28" font-size="15">The stack after libsodium\'s {FUNCTION} returns</text>',
        *panel("Stock", stock, rows, LEFT),
        *panel("HardenedSet", hardened, rows, LEFT + WIDTH + GAP),
    ]
    for row in range(0, rows, 4):
        parts.append(f'<text x="{LEFT - 6}" y="{TOP + row * CELL + 9}" text-anchor="end" font-size="10">')
        parts.append(f"{row * ROW_BYTES} B</text>")
    for index, (name, colour) in enumerate(COLOURS.items()):
        x = LEFT + 130 * index
        parts.append(f'<rect x="{x}" y="{bottom + 14}" width="{CELL}" height="{CELL}" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="{bottom + 24}">{name}</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        report = rewrite("libsodium.so", folder)
        OUTPUT.write_text(draw(dead_stack(report.input.path), dead_stack(report.output.path)))
