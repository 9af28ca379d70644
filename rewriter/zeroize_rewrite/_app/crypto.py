"""Whether a file holds crypto, and why we think so: a profile fits it, or it has the instructions or constants."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Literal

import capstone
import msgspec
import numpy as np
from numpy.typing import NDArray

from zeroize_rewrite._inputs.linking import LinkedFile
from zeroize_rewrite._knowledge.profiles import find_profile

_SIGNS = Path(__file__).with_name("crypto.toml")
# Four given words of 32 bits do not all turn up by chance, even in a file of 100 MB.
_ENOUGH_WORDS = 4
_ENOUGH_INSTRUCTIONS = 4
_RUN_UP = 96  # decoding from any byte falls into step with the real instructions within a few of them
_LONGEST_INSTRUCTION = 15
_NAMES_SHOWN = 4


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
    """Most constants are absent, and one pass that notes which of their first four bytes occur says so at once."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._starts: set[int] = set()
        wanted, could_be = _wanted_starts()
        for offset in range(min(4, len(content))):
            words = np.frombuffer(content, "<u4", (len(content) - offset) // 4, offset)
            likely = words[could_be[words.view("<u2")[::2]] & could_be[words.view("<u2")[1::2]]]
            self._starts.update(wanted[np.isin(wanted, likely)].tolist())

    def __contains__(self, constant: bytes) -> bool:
        return int.from_bytes(constant[:4], "little") in self._starts and constant in self._content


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


def crypto_in(file: LinkedFile) -> str | None:
    """Completes "it has ..."."""
    if not file.is_program and (profile := find_profile(file.soname or file.path.name, file.defines)):
        return f"the exports of the {profile.source}"
    content = file.path.read_bytes()
    code = b"".join(content[start:end] for start, end in file.code)
    reasons, searched = [], (SearchedBytes(content), SearchedBytes(code))
    if names := [sign.name for sign in signs().instruction if sign.is_in(code)]:
        reasons.append(f"{' and '.join(names)} instructions")
    if names := [sign.name for sign in signs().algorithm if sign.is_in(*searched)]:
        reasons.append(f"constants of {some_of(names)}")
    reasons += [sign.name for sign in signs().algorithm if file.defines.intersection(sign.exports)]
    return "; ".join(reasons) or None


def some_of(names: Iterable[str]) -> str:
    listed = list(names)
    rest = len(listed) - _NAMES_SHOWN
    return ", ".join(listed[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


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
