"""Decodes instructions to text with Capstone, and parses that text into the few effects that the walk needs.

The text is needed in any case: a moved instruction is assembled again from it, and a manifest records it. Parsing it
is ten times faster than Capstone's detail records, which also miss implicit operands. It also keeps the walk apart
from the cross-check and the proof, which take an instruction's effects from iced-x86.

An instruction that no table here names is taken to write its first operand and to read the others. One that is too
new for Capstone is decoded by iced-x86, and written as Capstone would write it.
"""

import re
from collections.abc import Container
from functools import lru_cache
from itertools import starmap
from typing import NamedTuple

import capstone
import iced_x86
from msgspec import Struct

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import Instruction

from .iced import LONGEST_INSTRUCTION

NAMES = ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16)))
RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11 = range(12)
RIP = 16
ARGUMENTS, CALLEE_SAVED = (RDI, RSI, RDX, RCX, R8, R9), (RBX, RBP, 12, 13, 14, 15)

# The *watched* registers may hold a result, so the writes to them decide what a trampoline may clear.
IN_RAX, IN_RDX, IN_XMM0, IN_XMM1, IN_X87, IN_XMM6_TO_15, IN_MMX = (1 << bit for bit in range(7))
WATCHED = IN_RAX | IN_RDX | IN_XMM0 | IN_XMM1 | IN_X87 | IN_XMM6_TO_15 | IN_MMX


class Register(Struct, frozen=True):
    number: int
    size: int


class MemoryOperand(Struct, frozen=True):
    base: int | None
    index_register: int | None
    indexed: bool
    displacement: int
    size: int
    scale: int = 1


Operand = Register | MemoryOperand | int | str


class Operation(Struct, frozen=True):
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
_WRITES_TWO = re.compile(r"(xchg|mulx|(cmp.+)?xadd)$")
_STRING = re.compile(r"(movs|stos|lods|scas|cmps|ins|outs)[bwdq]$")
_PADLOCK = """xstore xstore_alt xcryptecb xcryptcbc xcryptctr xcryptcfb xcryptofb xsha1 xsha256 xsha512 xsha512_alt
    montmul ccs_hash ccs_encrypt undoc"""
_IMPLICIT = {
    name: registers
    for names, registers in (
        ("cbw cwde cdqe lahf xlatb cmpxchg xbegin in", (RAX,)),
        ("cwd cdq cqo", (RDX,)),
        ("mul div idiv rdtsc rdpmc rdpkru rdpru xgetbv cmpxchg8b cmpxchg16b", (RAX, RDX)),
        ("loop loope loopne pcmpestri pcmpistri vpcmpestri vpcmpistri pcmpestri64 vpcmpestri64", (RCX,)),
        ("rdtscp", (RAX, RCX, RDX)),
        ("cpuid enclu getsec", (RAX, RBX, RCX, RDX)),
        ("syscall int", (RAX, RCX, R11)),
        (_PADLOCK, (RAX, RCX, RDX, RSI, RDI)),
    )
    for name in names.split()
}
_IMPLICITLY_READ = {
    name: registers
    for names, registers in (
        ("cwd cdq cqo sahf", (RAX,)),
        ("mulx", (RDX,)),
        ("xgetbv rdpmc rdpkru rdpru", (RCX,)),
        ("cmpxchg8b cmpxchg16b", (RBX, RCX)),
        ("pcmpestri pcmpestrm vpcmpestri vpcmpestrm", (RAX, RDX)),
        ("syscall", (RDI, RSI, RDX, R10, R8, R9)),
    )
    for name in names.split()
}
_ALL_VECTORS = re.compile(r"(vzeroall|f?xrstor.*|v?pcmp[ei]strm(64)?|v?p?gather.*|encodekey.*|aes..cwide.*)$")
_VECTOR = re.compile(r"[xyz]mm(\d+)")
_VECTOR_BITS = {0: IN_XMM0, 1: IN_XMM1, **dict.fromkeys(range(6, 16), IN_XMM6_TO_15)}
_X87_STORES = ("fst", "fnst", "fist", "fbst", "fxs", "fns", "fsave")
# After any legacy prefixes: REX2, or EVEX with map 4, where APX has its forms of the general instructions.
_APX = re.compile(rb"[\x26\x2e\x36\x3e\x64-\x67\xf0\xf2\xf3]*(\xd5|\x62[%b])" % re.escape(bytes(range(4, 256, 8))))


@lru_cache(maxsize=1 << 14)
def _operand(text: str) -> Operand:
    if register := _GENERAL.get(text.partition("{")[0]):  # a rounding mode may follow
        return register
    if "[" not in text:
        return int(text, 0) if text[0] in "-0123456789" else text
    head, _, inner = text.partition("[")
    base = index = None
    indexed, displacement, scale = False, 0, 1
    for term in inner.partition("]")[0].replace(" - ", " + -").split(" + "):
        name, star, factor = term.partition("*")
        if term[0] in "-0123456789":
            displacement = int(term, 0)
        elif name == "rip":
            base = RIP
        elif base is None and not star and name in _GENERAL:
            base = _GENERAL[name].number
        elif name != "riz":
            indexed, index = True, _GENERAL[name].number if name in _GENERAL else None
            scale = int(factor or 1)
    if head.endswith(("fs:", "gs:")):  # thread-local: neither the stack nor the image
        base = index = None
    return MemoryOperand(base, index, indexed, displacement, _SIZES.get(head.partition(" ")[0], _WIDEST), scale)


class _Kind(NamedTuple):
    """The effects that follow from the mnemonic alone."""

    name: str
    is_branch: bool
    written: int  # how many of the first operands
    first_read: int | None  # the operands from there on are read as values
    is_string: bool
    watched: int


@lru_cache(maxsize=1 << 12)
def _kind(mnemonic: str) -> _Kind:
    name = next((word for word in mnemonic.split() if word not in _PREFIXES), "nop")
    is_branch = name[0] == "j" or name in ("call", "ret", "loop", "loope", "loopne", "xbegin")
    written = 0 if is_branch or _ONLY_READS.match(name) else 2 if _WRITES_TWO.match(name) else 1
    first_read = 1 if _OVERWRITES.match(name) else None if name in ("cmp", "test") else 0
    watched = IN_XMM0 | IN_XMM1 | IN_XMM6_TO_15 if _ALL_VECTORS.match(name) else 0
    if name[0] == "f" or "rstor" in name:
        watched |= IN_X87
    return _Kind(name, is_branch, written, first_read, bool(_STRING.match(name)), watched)


@lru_cache(maxsize=1 << 16)
def operation(mnemonic: str, text: str) -> Operation:
    kind = _kind(mnemonic)
    name, is_branch = kind.name, kind.is_branch
    if is_branch and text.startswith("0x") and name not in _IMPLICIT:  # most of what the cache misses
        return Operation(name, (int(text, 16),), None, False, (), (), 0, True)
    operands = tuple(map(_operand, text.split(", "))) if text and name != "nop" else ()
    one_operand_multiply = name == "imul" and len(operands) == 1
    written = () if one_operand_multiply else operands[: kind.written]
    read = () if kind.first_read is None else operands[kind.first_read :]
    implicit = _IMPLICIT.get("mul" if one_operand_multiply else name, ())
    if kind.is_string and "xmm" not in text:
        implicit = (RCX, RSI, RDI, RAX) if name.startswith("lods") else (RCX, RSI, RDI)
    writes = (*(operand.number for operand in written if isinstance(operand, Register)), *implicit)
    implicit_reads = (*((RAX,) if name == "syscall" else implicit), *_IMPLICITLY_READ.get(name, ()))
    reads = (*(operand.number for operand in read if isinstance(operand, Register)), *implicit_reads)

    watched = kind.watched | (IN_RAX if RAX in writes else 0) | (IN_RDX if RDX in writes else 0)
    if written and isinstance(written[0], str) and (vector := _VECTOR.match(written[0])):
        watched |= _VECTOR_BITS.get(int(vector[1]), 0)
    if any(isinstance(operand, str) and operand.startswith("mm") for operand in operands):
        watched |= IN_MMX
    memory = next((operand for operand in operands if isinstance(operand, MemoryOperand)), None)
    stores = memory in written and not (name[0] == "f" and not name.startswith(_X87_STORES))
    return Operation(name, operands, memory, stores, reads, writes, watched, is_branch)


def _capstone_style() -> iced_x86.Formatter:
    formatter = iced_x86.Formatter(iced_x86.FormatterSyntax.INTEL)
    formatter.hex_prefix, formatter.hex_suffix, formatter.uppercase_hex = "0x", "", False
    formatter.space_after_operand_separator = formatter.space_between_memory_add_operators = True
    formatter.rip_relative_addresses = True
    formatter.memory_size_options = iced_x86.MemorySizeOptions.ALWAYS
    return formatter


_FORMATTER = _capstone_style()


def decode_newer(code: bytes, address: int) -> Instruction | None:
    """Decodes an instruction that Capstone rejects. No branch is that new, so a branch is not accepted here."""
    found = iced_x86.Decoder(64, code, ip=address).decode()
    if found.is_invalid or found.flow_control != iced_x86.FlowControl.NEXT:
        return None
    return Instruction(address, found.len, _FORMATTER.format_mnemonic(found), _FORMATTER.format_all_operands(found))


class Decoder:
    _CHUNK = 120  # bytes decoded at a miss: most runs end sooner, and data may follow
    _DESCRIBED_CHUNK = 1024  # the same up to the end of an FDE, nearly all of which will be asked for
    _KEPT = 1 << 13

    def __init__(self, image: Image, chunk: int = _CHUNK, frames: UnwindTables | None = None) -> None:
        """With `frames`, the decoder reads ahead to the end of each FDE, which suits a walk of whole functions."""
        self._image, self._chunk, self._frames = image, chunk, frames
        self._capstone = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
        self._decoded: dict[int, Instruction] = {}

    def at(self, address: int) -> Instruction | None:
        found = self._decoded.get(address)
        if found is None and self._image.is_code(address):
            if len(self._decoded) > self._KEPT:
                self._decoded.clear()
            rows = self._capstone.disasm_lite(self._image.rest(address, self._chunk_at(address)), address)
            self._decoded |= {found.address: found for found in starmap(Instruction, rows)}
            found = self._decoded.get(address) or decode_newer(self._image.rest(address, LONGEST_INSTRUCTION), address)
        return found

    def _chunk_at(self, address: int) -> int:
        frame = self._frames and self._frames.at(address)
        return max(min(frame.end - address, self._DESCRIBED_CHUNK), LONGEST_INSTRUCTION) if frame else self._chunk

    def why_not(self, address: int) -> str:
        """Describes what stands at an address where `at` finds no instruction."""
        if not self._image.is_code(address):
            return "a path that leaves the code"
        if _APX.match(self._image.rest(address, LONGEST_INSTRUCTION)):
            return "an APX instruction, which cannot be decoded yet"
        return "an instruction that cannot be decoded"

    def past_padding(self, address: int, stops: Container[int]) -> int:
        while address not in stops and (found := self.at(address)) and found.mnemonic in ("nop", "int3"):
            address += found.size
        return address
