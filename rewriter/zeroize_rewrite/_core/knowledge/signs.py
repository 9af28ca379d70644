"""The instructions and constants by which crypto code is known, in a file and function by function."""

import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Literal

import capstone
import msgspec
import numpy as np
from numpy.typing import NDArray
from zeroize_analysis.elf.image import Image
from zeroize_analysis.program.cross_references import CrossReferences

_SIGNS = Path(__file__).with_name("signs.toml")
# Four given words of 32 bits do not all turn up by chance, even in a file of 100 MB.
_ENOUGH_WORDS = 4
_ENOUGH_INSTRUCTIONS = 4
_RUN_UP = 96  # decoding from any byte falls into step with the real instructions within a few of them
_LONGEST_INSTRUCTION = 15
_MANY_PLACES = 100_000
# In a file that has the algorithm, this many of its words in one function are no chance.
_WORDS_IN_A_FUNCTION = 3
_TABLE_START = 128  # how far before a constant the table that holds it may start


class InstructionSign(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    mnemonics: tuple[str, ...]
    opcode: str

    def is_in(self, code: bytes) -> bool:
        matches = re.finditer(self.opcode.encode(), code, re.DOTALL)
        real = (match for match in matches if _mnemonic_at(code, match.end() - 1).startswith(self.mnemonics))
        return len(list(islice(real, _ENOUGH_INSTRUCTIONS))) == _ENOUGH_INSTRUCTIONS


class AlgorithmSign(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    words: tuple[str, ...] = ()
    in_code: bool = False
    tables: tuple[str, ...] = ()
    exports: tuple[str, ...] = ()

    def is_in(self, content: "SearchedBytes", code: "SearchedBytes") -> bool:
        if any(bytes.fromhex(table) in content for table in self.tables):
            return True
        area = code if self.in_code else content
        found = [word for word in map(bytes.fromhex, self.words) if word[::-1] in area or word in area]
        return bool(found) and len(found) >= min(_ENOUGH_WORDS, len(self.words))


class SearchedBytes:
    """Most constants are absent, and one pass that notes where their first four bytes occur says so at once."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._places = defaultdict[int, list[NDArray[np.intp]]](list)  # by those four bytes
        wanted, could_be = _wanted_starts()
        for offset in range(min(4, len(content))):
            words = np.frombuffer(content, "<u4", (len(content) - offset) // 4, offset)
            likely = np.flatnonzero(could_be[words.view("<u2")[::2]] & could_be[words.view("<u2")[1::2]])
            found = likely[np.isin(words[likely], wanted)]
            for word in np.unique(words[found]).tolist():
                self._places[word].append(offset + 4 * found[words[found] == word])

    def __contains__(self, constant: bytes) -> bool:
        return next(self.offsets(constant), None) is not None

    def offsets(self, constant: bytes) -> Iterator[int]:
        for places in self._places.get(int.from_bytes(constant[:4], "little"), ()):
            if len(places) > _MANY_PLACES:  # such as four zeros
                yield from (match.start() for match in re.finditer(re.escape(constant), self._content))
                return
            yield from (at for at in places.tolist() if self._content.startswith(constant, at))


class CryptoSigns(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1]
    instruction: tuple[InstructionSign, ...]
    algorithm: tuple[AlgorithmSign, ...]


@cache
def signs() -> CryptoSigns:
    return msgspec.convert(tomllib.loads(_SIGNS.read_text()), CryptoSigns)


@cache
def _wanted_starts() -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
    """The first four bytes of each constant, either way round; and for each 16 bits, whether they are half of one."""
    constants = [bytes.fromhex(text) for sign in signs().algorithm for text in (*sign.words, *sign.tables)]
    starts = np.frombuffer(b"".join(each[:4] + each[::-1][:4] for each in constants), "<u4")
    return starts, np.isin(np.arange(1 << 16), starts.view("<u2"))


def functions_with_signs(xrefs: CrossReferences) -> dict[int, set[str]]:
    """The functions that have the instructions, or that hold or refer to the constants, with the algorithms' names."""
    image, found = xrefs.image, defaultdict[int, set[str]](set)
    code = [(start, image.read(start, end - start)) for start, end in image.code_ranges]
    for instruction in signs().instruction:
        opcode = re.compile(instruction.opcode.encode(), re.DOTALL)
        for function in {xrefs.owner(start + match.start()) for start, each in code for match in opcode.finditer(each)}:
            if any(name.startswith(instruction.mnemonics) for name in xrefs.mnemonics(function)):
                found[function].add(instruction.name)
    content, only_code = SearchedBytes(image.data), SearchedBytes(b"".join(each for _, each in code))
    for algorithm in (each for each in signs().algorithm if each.is_in(content, only_code)):
        counts, enough = Counter[int](), min(_WORDS_IN_A_FUNCTION, len(algorithm.words) or 1)
        for word in map(bytes.fromhex, algorithm.words):
            counts.update({*_users(xrefs, content, word), *_users(xrefs, content, word[::-1])})
        for table in map(bytes.fromhex, algorithm.tables):
            counts.update(dict.fromkeys(_users(xrefs, content, table), _WORDS_IN_A_FUNCTION))
        for function in (function for function, count in counts.items() if count >= enough):
            found[function].add(algorithm.name)
    return {function: names for function, names in found.items() if function in xrefs.functions}


def _users(xrefs: CrossReferences, content: SearchedBytes, constant: bytes) -> Iterator[int]:
    for address in _addresses(xrefs.image, content.offsets(constant)):
        if xrefs.image.is_code(address):
            yield xrefs.owner(address)
        for start in xrefs.mentioned_between(address - _TABLE_START, address + 1)[-1:]:
            if start not in xrefs.functions:
                yield from xrefs.mentioned_by[start]


def _addresses(image: Image, offsets: Iterable[int]) -> Iterator[int]:
    for offset in offsets:
        yield from (
            each.address + offset - each.offset for each in image.loads if 0 <= offset - each.offset < each.file_size
        )


def _mnemonic_at(code: bytes, offset: int) -> str:
    start = max(0, offset - _RUN_UP)
    for address, size, mnemonic, _ in _decoder().disasm_lite(code[start : offset + _LONGEST_INSTRUCTION], start):
        if address + size > offset:
            return str(mnemonic)
    return ""


@cache
def _decoder() -> capstone.Cs:
    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    decoder.skipdata = True
    return decoder
