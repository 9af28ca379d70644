"""Assembly text in, position-independent code out. Keystone encodes each instruction and Capstone reads it back.

Beyond Intel syntax a line may hold `label:`, a reference `@label` or `@0x1234` (an address in the library), a comment
after `;`, an unwind rule (see cfi.py), or one of these:

    .routine NAME                  starts a function
    .clobbers REG, ...             the only general registers that a call to it may change; or `nothing`, `caller_saved`
    .falls_into NAME               it runs on into that routine, which must come next
    .shares_record                 lets it share an unwind record with the like ones around it
    .landing BACK[, shared]        an exception from the call that returns to BACK lands here, or at the shared pad
    .personality NAME              gives it a personality routine other than the usual one
    .align N                       pads
    .bytes HEX[, OFFSET, ADDRESS]  an instruction, whose displacement at OFFSET must lead to ADDRESS
    .constant HEX                  data that belongs to the routine, behind its last instruction
    .data HEX                      data outside any routine
    .offsets BASE, A, B            two places, as 32-bit offsets from a third
    .scratch REG, ...              the only general registers that the instructions up to `.end_scratch` may write
    .moves_stack                   the next instruction moves rsp to a copy of the words that the routine has in use
    .embed TARGET[, NAME, ...]     compiled C; see embedded.py

`link` checks `.clobbers` and `.falls_into` against the decoded instructions, and a routine that runs past its end
without the second is an error.

An address that is in `Assembly.redirects` leads to that label instead, unless it is written `@0x1234.exact`.
Every reference takes 32 bits, so the layout is known before the addresses are.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import capstone
import keystone

from zeroize_patches.errors import EncodingError

from . import cfi, clobbers, embedded

_PLACEHOLDER = 0x11223344
_REFERENCE = re.compile(r"@([\w.]+)")
_NUMBER = re.compile(r"(?<![\w(])(?:- ?)?(?:0x[0-9a-f]+|\d+)\b")
_SIZE = re.compile(r"(\w*(word|byte) )?ptr ")
_INT3 = b"\xcc"
# An unwinder reads a record from its start, so it must stay short.
_MOST_SHARING = 32
# Keystone rejects these, or is known to get them wrong.
_BY_HAND = {
    "endbr64": "f30f1efa",
    "notrack jmp r9": "3e41ffe1",
    "mov rax, qword ptr fs:[0]": "64488b042500000000",
    "rdpkru": "0f01ee",
    "wrpkru": "0f01ef",
}


class _Encoded(NamedTuple):
    code: bytes
    field: int  # where the placeholder is, or -1


@dataclass
class Routine:
    name: str
    start: int
    end: int = 0
    rules: list[tuple[int, bytes]] = field(default_factory=list)
    landing: cfi.Landing | None = None
    shares_record: bool = False
    personality: str | None = None
    clobbers: frozenset[str] | None = None  # None where it does not say
    falls_into: str | None = None
    last: bytes = b""  # its last instruction, unless a constant follows that
    compiled_rules: bytes | None = None  # for a function of the C, in place of `rules`

    def can_share_record(self, first: "Routine") -> bool:
        """So can routines that never move rsp, since their record is empty."""
        if self.shares_record or first.shares_record:
            return self.shares_record and first.shares_record
        return not any(each.rules or each.compiled_rules or each.landing or each.personality for each in (self, first))


@cache
def _engines() -> tuple[keystone.Ks, capstone.Cs]:
    assembler = keystone.Ks(keystone.KS_ARCH_X86, keystone.KS_MODE_64)
    return assembler, capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)


def _value(number: re.Match[str]) -> int:
    return int(number[0].replace(" ", ""), 0)


def _canonical(text: str, with_sizes: bool) -> str:
    text = text.replace("movabs", "mov").replace(" + 0]", "]").replace(" - ", " + -").replace("*1", "")
    text = _NUMBER.sub(
        lambda number: str(_value(number) % (1 << 32 if -(1 << 31) <= _value(number) < 0 else 1 << 64)), text
    )
    # Capstone prints a negative immediate as unsigned, at the width of the operand.
    text = re.sub(
        r"\d{20}", lambda wide: str(int(wide[0]) % (1 << 32)) if int(wide[0]) >> 31 == (1 << 33) - 1 else wide[0], text
    )
    return (text if with_sizes else _SIZE.sub("", text)).strip()


@lru_cache(maxsize=1 << 14)
def _encode(text: str) -> _Encoded:
    assembler, reader = _engines()
    try:
        # Keystone reads decimal as hex once anyone in the process has set its syntax.
        in_hex = _NUMBER.sub(lambda number: hex(_value(number)), text)
        code = bytes.fromhex(_BY_HAND[text]) if text in _BY_HAND else bytes(assembler.asm(in_hex, 0)[0] or ())
    except keystone.KsError as error:
        raise EncodingError(f"Keystone rejects `{text}`: {error}") from None
    read = " / ".join(f"{mnemonic} {operands}" for _, _, mnemonic, operands in reader.disasm_lite(code, 0))
    if _canonical(read, "ptr" in text) != _canonical(text, "ptr" in text):
        raise EncodingError(f"Keystone turned `{text}` into `{read}`")
    if hex(_PLACEHOLDER) not in text:
        return _Encoded(code, -1)
    return _Encoded(code, code.index(_PLACEHOLDER.to_bytes(4, "little")) if "rip" in text else len(code) - 4)


def size_of(instruction: str) -> int:
    return len(_encode(instruction).code)


class Assembly:
    def __init__(self) -> None:
        self.code = bytearray()
        self.labels: dict[str, int] = {}
        self.routines: list[Routine] = []
        self.redirects: dict[str, str] = {}
        self.imports: list[str] = []  # those of the embedded C, whose slots `link` must be given
        self.variables: dict[str, int] = {}  # the embedded C's, by their offset from the label `c_variables`
        self.variables_size = 0
        self._embedded: dict[str, str] = {}  # the source of each label of the C
        self._references: list[tuple[int, int, str]] = []  # field, end of instruction, label
        self._offsets: list[tuple[int, int, str]] = []  # field, the address that it counts from, label
        self._scratch: list[tuple[int, frozenset[str]]] = []  # the start of each open `.scratch`, and its registers
        self._stack_moves: set[int] = set()

    def add(self, source: str) -> None:
        for line in source.splitlines():
            line = line.partition(";")[0].strip()
            if line.endswith(":"):
                self._define(line[:-1])
            elif line.startswith("."):
                self._direct(*line.replace(",", "").split())
            elif line:
                self._instruction(line)

    def link(self, base: int, outside: Mapping[str, int]) -> bytes:
        self.check()
        code = bytearray(self.code)
        outside = {**outside, **{name: outside["c_variables"] + at for name, at in self.variables.items()}}
        for at, origin, label in [*((at, base + end, label) for at, end, label in self._references), *self._offsets]:
            inside = self.labels.get(label)
            if inside is None and label[0] != "0" and label not in outside:
                raise EncodingError(f"the label {label} is not defined")
            target = base + inside if inside is not None else _address(label) if label[0] == "0" else outside[label]
            code[at : at + 4] = (target - origin).to_bytes(4, "little", signed=True)
        return bytes(code)

    def check(self) -> None:
        """Raises EncodingError if a routine does not do what it declares."""
        for routine, following in pairwise([*self.routines, None]):
            assert routine is not None
            _check_order(routine, following)
        by_hand = self.labels.keys() - self._embedded.keys()  # the C is taken to clobber what the psABI allows
        targets = {end: self.labels[label] for _, end, label in self._references if label in by_hand}
        declared = {routine.start: routine.clobbers for routine in self.routines if routine.clobbers is not None}
        finder = clobbers.ClobberFinder(bytes(self.code), targets, declared, self._stack_moves)
        for routine in self.routines:
            if routine.clobbers is not None and routine.compiled_rules is None:
                _check_declared(f"the routine {routine.name}", finder.clobbers(routine.start), routine.clobbers)

    def descriptions(self, base: int) -> list[cfi.Description]:
        """The unwind records, for code at `base`."""
        groups: list[list[Routine]] = []
        for routine in self.routines:
            if groups and routine.can_share_record(groups[-1][0]) and len(groups[-1]) < _MOST_SHARING:
                groups[-1].append(routine)
            else:
                groups.append([routine])
        return [_description(group, base, self.labels) for group in groups]

    def _define(self, label: str) -> None:
        if self.labels.setdefault(label, len(self.code)) != len(self.code) or label in self.variables:
            raise EncodingError(f"the label {label} is defined twice")

    def _direct(self, directive: str, *operands: str) -> None:
        here = len(self.code)
        if directive == ".align":
            self.code += _INT3 * (-here % int(operands[0]))
        elif directive == ".routine":
            self._define(operands[0])
            self.routines.append(Routine(operands[0], here))
        elif directive == ".clobbers":
            self.routines[-1].clobbers = clobbers.registers_named(operands)
        elif directive == ".falls_into":
            self.routines[-1].falls_into = operands[0]
        elif directive == ".scratch":
            self._scratch.append((here, clobbers.registers_named(operands)))
        elif directive == ".end_scratch":
            start, allowed = self._scratch.pop()
            written = clobbers.written_by(bytes(self.code[start:]))
            _check_declared(f"a piece of {self.routines[-1].name}", written, allowed)
        elif directive == ".moves_stack":
            self._stack_moves.add(here)
        elif directive == ".constant":
            self._append(bytes.fromhex(operands[0]))
            self.routines[-1].last = b""
        elif directive == ".bytes":
            self._append(bytes.fromhex(operands[0]))
            if len(operands) > 1:
                self._references.append((here + int(operands[1]), len(self.code), operands[2]))
        elif directive == ".data":
            self.code += bytes.fromhex(operands[0])
        elif directive == ".offsets":
            self._offsets += [(here + 4 * n, int(operands[0], 16), label) for n, label in enumerate(operands[1:])]
            self.code += bytes(4 * len(operands[1:]))
        elif directive == ".embed":
            self._embed(operands[0], operands[1:])
        elif directive == ".personality":
            self.routines[-1].personality = operands[0]
        elif directive == ".landing":
            self.routines[-1].landing = cfi.Landing(self.labels[operands[0]], None if operands[1:] else here)
        elif directive == ".shares_record":
            self.routines[-1].shares_record = True
        else:
            self.routines[-1].rules.append((here, cfi.rule(directive, operands)))

    def _embed(self, target: str, names: Sequence[str]) -> None:
        if missing := set(names) - embedded.pieces(target).keys():
            raise EncodingError(f"the {target} does not define {min(missing)}")
        undefined = {label for _, _, label in self._references} - self.labels.keys()
        for piece in embedded.reached(target, [*names, *undefined]):
            if all(self._embedded.get(label) == piece.source for label in piece.labels):
                continue
            if twice := piece.labels.keys() & (self.labels.keys() | self.variables.keys()):
                raise EncodingError(f"the label {min(twice)} is defined twice")
            self._embedded |= dict.fromkeys(piece.labels, piece.source)
            if piece.content is None:
                start = self.variables_size + -self.variables_size % piece.align
                self.variables |= {label: start + at for label, at in piece.labels.items()}
                self.variables_size = start + piece.size
            else:
                self._place(piece, bytes.fromhex(piece.content))

    def _place(self, piece: embedded.Piece, content: bytes) -> None:
        self._direct(".align", str(piece.align))
        start = len(self.code)
        self.code += content
        self.labels |= {label: start + at for label, at in piece.labels.items()}
        for label, size, rules in piece.functions:
            at = self.labels[label]
            clobbered = clobbers.registers_named(("caller_saved",))
            self.routines.append(Routine(label, at, at + size, clobbers=clobbered, compiled_rules=bytes.fromhex(rules)))
        for at, label, addend in piece.references:
            self._references.append((start + at, start + at - addend, label))
            if label.startswith("slot.") and label.removeprefix("slot.") not in self.imports:
                self.imports.append(label.removeprefix("slot."))

    def _instruction(self, line: str) -> None:
        reference = _REFERENCE.search(line) if "@" in line else None
        code, at = _encode(line.replace(reference[0], hex(_PLACEHOLDER)) if reference else line)
        if reference:
            label = self.redirects.get(reference[1], reference[1])
            self._references.append((len(self.code) + at, len(self.code) + len(code), label))
        self._append(code)

    def _append(self, code: bytes) -> None:
        self.code += code
        routine = self.routines[-1]
        routine.end, routine.last = len(self.code), code


def _check_declared(what: str, changed: frozenset[str], declared: frozenset[str]) -> None:
    if undeclared := changed - declared:
        raise EncodingError(f"{what} clobbers {', '.join(sorted(undeclared))} without declaring it")


def _check_order(routine: Routine, following: Routine | None) -> None:
    runs_on = clobbers.falls_through(routine.last)
    if routine.falls_into is None:
        if runs_on:
            raise EncodingError(f"the routine {routine.name} runs past its end without declaring it")
    elif not runs_on:
        raise EncodingError(f"the routine {routine.name} does not fall into {routine.falls_into}, as it declares")
    elif following is None or (following.name, following.start) != (routine.falls_into, routine.end):
        raise EncodingError(f"the routine {routine.falls_into} must come straight after {routine.name}")


def _address(label: str) -> int:
    return int(label.partition(".")[0], 16)


def _description(routines: list[Routine], base: int, labels: Mapping[str, int]) -> cfi.Description:
    start, rules = routines[0].start, list[tuple[int, bytes]]()
    for routine, following in pairwise(routines):
        if routine.rules:
            rules += [(routine.rules[0][0], cfi.REMEMBER), *routine.rules, (following.start, cfi.RESTORE)]
    rules += routines[-1].rules
    landings = (routine.landing for routine in routines if routine.landing)
    return cfi.Description(
        base + start,
        routines[-1].end - start,
        routines[0].compiled_rules or cfi.program((offset - start, rule) for offset, rule in rules),
        tuple(cfi.Landing(back - start, None if pad is None else pad - start) for back, pad in landings),
        personality=base + labels[routines[0].personality] if routines[0].personality else None,
    )


def branch(mnemonic: str, source: int, target: int) -> bytes:
    """A near call or jump at `source`."""
    code, at = _encode(f"{mnemonic} {_PLACEHOLDER:#x}")
    return code[:at] + (target - source - len(code)).to_bytes(4, "little", signed=True)
