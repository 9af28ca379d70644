"""Capstone's text, turned into the few effects that the stack walk needs.

The text is parsed rather than Capstone's detail records because it is ten times faster, repeats enough to cache,
and the records miss implicit operands. Whatever is not named here writes its first operand and reads the rest.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import capstone

from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Instruction

NAMES = ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16)))
RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11 = range(12)
RIP = 16

# Bits for the registers whose fate decides what may be cleared.
IN_RAX, IN_RDX, IN_XMM0, IN_XMM1, IN_X87, IN_XMM6_TO_15, IN_MMX = (1 << bit for bit in range(7))
WATCHED = IN_RAX | IN_RDX | IN_XMM0 | IN_XMM1 | IN_X87 | IN_XMM6_TO_15 | IN_MMX


class Register(NamedTuple):
    number: int
    size: int


class MemoryOperand(NamedTuple):
    base: int | None
    index_register: int | None
    indexed: bool
    displacement: int
    size: int


Operand = Register | MemoryOperand | int | str


@dataclass(frozen=True, slots=True)
class Operation:
    name: str  # without prefixes
    operands: tuple[Operand, ...]
    memory: MemoryOperand | None
    stores: bool
    reads: tuple[int, ...]  # general registers read as values
    writes: tuple[int, ...]
    watched: int  # the watched registers written
    is_branch: bool


_GENERAL = {name: Register(number, 8) for number, name in enumerate(NAMES)}
for _number, _name in enumerate(NAMES[:8]):
    _low = _name[1] + "l" if _name[2] == "x" else _name[1:] + "l"
    _GENERAL |= {"e" + _name[1:]: Register(_number, 4), _name[1:]: Register(_number, 2), _low: Register(_number, 1)}
_GENERAL |= {name: Register(number, 1) for number, name in enumerate(("ah", "ch", "dh", "bh"))}
_GENERAL |= {f"r{n}{end}": Register(n, size) for n in range(8, 16) for end, size in (("d", 4), ("w", 2), ("b", 1))}

_SIZES = {"byte": 1, "word": 2, "dword": 4, "qword": 8, "tbyte": 10, "xword": 10, "xmmword": 16, "ymmword": 32}
_WIDEST = 64
_PREFIXES = {"lock", "rep", "repe", "repne", "repz", "repnz", "bnd", "notrack", "xacquire", "xrelease", "data16"}
_ONLY_READS = re.compile(r"(cmp|test|bt|push|nop|prefetch.*|clflush.*|v?u?comis[sd]|v?ptest|mul|i?div|v?ldmxcsr)$")
_OVERWRITES = re.compile(r"(v?mov(?!s[bwdq]$).*|lea|pop|set.*|v?pmovmskb|v?pextr.|v?cvt.*|rd(rand|seed)|kmov.)$")
_WRITES_TWO = {"xchg", "xadd", "mulx"}
_STRING = re.compile(r"(movs|stos|lods|scas|cmps|ins|outs)[bwdq]$")
_IMPLICIT = {
    name: registers
    for names, registers in (
        ("cbw cwde cdqe lahf xlatb cmpxchg xbegin in", (RAX,)),
        ("cwd cdq cqo", (RDX,)),
        ("mul div idiv rdtsc rdpmc rdpkru xgetbv cmpxchg8b cmpxchg16b", (RAX, RDX)),
        ("loop loope loopne pcmpestri pcmpistri vpcmpestri vpcmpistri", (RCX,)),
        ("rdtscp", (RAX, RCX, RDX)),
        ("cpuid enclu getsec", (RAX, RBX, RCX, RDX)),
        ("syscall int", (RAX, RCX, R11)),
        ("xstore xcryptecb xcryptcbc xcryptctr xcryptcfb xcryptofb xsha1 xsha256 montmul", (RAX, RCX, RDX, RSI, RDI)),
    )
    for name in names.split()
}
_ALL_VECTORS = re.compile(r"(vzeroall|f?xrstor.*|v?pcmp[ei]strm|v?p?gather.*)$")
_VECTOR = re.compile(r"[xyz]mm(\d+)")


def _operand(text: str) -> Operand:
    if text in _GENERAL:
        return _GENERAL[text]
    if "[" not in text:
        return int(text, 0) if text[0] in "-0123456789" else text
    head, _, inner = text.partition("[")
    base = index = None
    indexed, displacement = False, 0
    for term in inner.partition("]")[0].replace(" - ", " + -").split(" + "):
        name, star, _ = term.partition("*")
        if term[0] in "-0123456789":
            displacement = int(term, 0)
        elif name == "rip":
            base = RIP
        elif base is None and not star and name in _GENERAL:
            base = _GENERAL[name].number
        elif name != "riz":
            indexed, index = True, _GENERAL[name].number if name in _GENERAL else None
    if head.endswith(("fs:", "gs:")):  # thread-local: neither the stack nor the image
        base = index = None
    return MemoryOperand(base, index, indexed, displacement, _SIZES.get(head.partition(" ")[0], _WIDEST))


@lru_cache(maxsize=1 << 16)
def operation(mnemonic: str, text: str) -> Operation:
    name = next((word for word in mnemonic.split() if word not in _PREFIXES), "nop")
    operands = tuple(map(_operand, text.split(", "))) if text and name != "nop" else ()
    is_branch = name[0] == "j" or name in ("call", "ret", "loop", "loope", "loopne", "xbegin")
    one_operand_multiply = name == "imul" and len(operands) == 1
    only_reads = is_branch or one_operand_multiply or _ONLY_READS.match(name)
    written = () if only_reads else operands[: 2 if name in _WRITES_TWO else 1]
    read = operands[1:] if _OVERWRITES.match(name) else () if name in ("cmp", "test") else operands
    implicit = _IMPLICIT.get("mul" if one_operand_multiply else name, ())
    if _STRING.match(name) and "xmm" not in text:
        implicit = (RCX, RSI, RDI, RAX) if name.startswith("lods") else (RCX, RSI, RDI)
    writes = (*(operand.number for operand in written if isinstance(operand, Register)), *implicit)
    implicit_reads = (RAX, RDI, RSI, RDX, R10, R8, R9) if name == "syscall" else implicit
    reads = (*(operand.number for operand in read if isinstance(operand, Register)), *implicit_reads)

    watched = IN_RAX * (RAX in writes) | IN_RDX * (RDX in writes)
    if written and isinstance(written[0], str) and (vector := _VECTOR.match(written[0])):
        number = int(vector[1])
        watched |= IN_XMM0 * (number == 0) | IN_XMM1 * (number == 1) | IN_XMM6_TO_15 * (6 <= number <= 15)
    if _ALL_VECTORS.match(name):
        watched |= IN_XMM0 | IN_XMM1 | IN_XMM6_TO_15
    if name[0] == "f" or "rstor" in name:
        watched |= IN_X87
    if any(isinstance(operand, str) and operand.startswith("mm") for operand in operands):
        watched |= IN_MMX
    memory = next((operand for operand in operands if isinstance(operand, MemoryOperand)), None)
    stores = memory in written and not (name[0] == "f" and not name.startswith(("fst", "fnst", "fist", "fxs", "fns")))
    return Operation(name, operands, memory, stores, reads, writes, watched, is_branch)


class Decoder:
    _CHUNK = 240  # bytes decoded at a miss: most runs end sooner, and data may follow
    _KEPT = 1 << 18

    def __init__(self, image: Image) -> None:
        self._image = image
        self._capstone = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
        self._decoded: dict[int, Instruction] = {}

    def at(self, address: int) -> Instruction | None:
        found = self._decoded.get(address)
        if found is None and self._image.is_code(address):
            if len(self._decoded) > self._KEPT:
                self._decoded.clear()
            for row in self._capstone.disasm_lite(self._image.rest(address, self._CHUNK), address):
                self._decoded[row[0]] = Instruction._make(row)
            found = self._decoded.get(address)
        return found

    def past_padding(self, address: int, stops: set[int]) -> int:
        while address not in stops and (found := self.at(address)) and found.mnemonic in ("nop", "int3"):
            address += found.size
        return address
