"""Maps and relocates a library as the dynamic loader would, with every import bound at once."""

from collections.abc import Callable
from itertools import groupby

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import ABSOLUTE, DT, IFUNC, PT, R, Symbol, align_up
from zeroize_analysis.elf.structures import EXECUTE as IS_EXECUTABLE
from zeroize_analysis.elf.structures import WRITE as IS_WRITABLE
from zeroize_analysis.errors import UnsupportedError
from zeroize_patches.x86_64.abi import PAGE

from .memory import EXECUTE, READ, WRITE, Memory
from .system import CANARY, THREAD, TLS_ADDRESS

_CANARY_VALUE = 0x7C3A_91E5_D2B4_6800
_MAX_TLS = 64 << 20


def map_segments(memory: Memory, image: Image, base: int) -> None:
    access: dict[int, int] = {}
    for load in image.loads:
        wanted = READ | (WRITE if load.flags & IS_WRITABLE else 0) | (EXECUTE if load.flags & IS_EXECUTABLE else 0)
        for page in range(load.address // PAGE, align_up(load.address + load.size, PAGE) // PAGE):
            access[page] = access.get(page, 0) | wanted
    if relro := image.segment(PT.RELRO):
        read_only = range(relro.address // PAGE, (relro.address + relro.size) // PAGE)
        access = {page: wanted & ~WRITE if page in read_only else wanted for page, wanted in access.items()}
    for (_, wanted), run in groupby(enumerate(sorted(access)), lambda pair: (pair[1] - pair[0], access[pair[1]])):
        pages = [page for _, page in run]
        region = memory.map(base + pages[0] * PAGE, len(pages) * PAGE, wanted)
        for load in image.loads:
            start, end = max(load.address, region.start - base), min(load.address + load.file_size, region.end - base)
            memory.write(base + start, image.read(start, max(end - start, 0)), READ)


def relocate(
    memory: Memory, image: Image, base: int, imported: Callable[[Symbol], int], tls_resolver: int
) -> list[tuple[int, int]]:
    """Also sets up the thread. Gives the cells that an IFUNC resolver must fill, each with its resolver."""
    tls, pending = image.segment(PT.TLS), []
    tls_size = align_up(tls.size, max(tls.align, 1)) if tls else 0
    if tls_size > _MAX_TLS:
        raise UnsupportedError(f"its thread-local data is larger than the limit of {_MAX_TLS >> 20} MiB")
    for cell, (kind, index, addend, _) in image.relocations.items():
        symbol, value = image.symbols[index], 0
        if kind == R.COPY:  # a library's variable, which stays zero
            continue
        if kind == R.RELATIVE:
            value = base + addend
        elif kind == R.IRELATIVE or (symbol.type == IFUNC and symbol.defined):
            pending.append((base + cell, base + symbol.value + addend))
        elif kind in (R.DIRECT, R.GLOB_DAT, R.JUMP_SLOT):
            outside = symbol.value if symbol.section == ABSOLUTE else 0 if symbol.defined else imported(symbol)
            value = (base + symbol.value if symbol.defined else outside) + addend
        elif kind in (R.DTPOFF, R.TPOFF):
            value = symbol.value + addend - (tls_size if kind == R.TPOFF else 0)
        elif kind == R.TLSDESC:
            value = tls_resolver
            memory.set_word(base + cell + 8, symbol.value + addend - tls_size, READ)
        elif kind != R.DTPMOD:
            raise UnsupportedError(f"its relocation of type {kind} at {cell:#x} cannot be emulated")
        memory.set_word(base + cell, value, READ)
    memory.map(THREAD - align_up(tls_size, PAGE), align_up(tls_size, PAGE) + PAGE)
    for address, word in ((THREAD, THREAD), (CANARY, _CANARY_VALUE), (TLS_ADDRESS, THREAD - tls_size)):
        memory.set_word(address, word)
    if tls:
        memory.write(THREAD - tls_size, memory.read(base + tls.address, tls.file_size))
    return pending


def constructors(memory: Memory, image: Image, base: int) -> list[int]:
    table = base + image.tags.get(DT.INIT_ARRAY, 0)
    first = [base + image.tags[DT.INIT]] if DT.INIT in image.tags else []
    return first + [memory.word(table + at) for at in range(0, image.tags.get(DT.INIT_ARRAYSZ, 0), 8)]
