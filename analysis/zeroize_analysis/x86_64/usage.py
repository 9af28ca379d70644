"""Tells which scratch registers an instruction reads and writes, as bit masks, for the liveness analysis."""

import re
from typing import NamedTuple

import iced_x86
from iced_x86 import OpAccess, OpKind, RegisterExt

from .iced import ARITHMETIC_FLAGS, MNEMONICS, REGISTER_NAMES

GENERAL = ("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11")
NAMES = (*GENERAL, *(f"xmm{number}" for number in range(32)), *(f"k{number}" for number in range(8)), "flags", "st0")
BITS = {name: 1 << number for number, name in enumerate(NAMES)}
EVERY = sum(BITS.values())


def bits(*names: str) -> int:
    return sum(BITS[name] for name in names)


def names_of(mask: int) -> tuple[str, ...]:
    return tuple(name for name in NAMES if mask & BITS[name])


VECTORS = bits(*(f"xmm{number}" for number in range(16)))
AVX512_ONLY = EVERY & ~(bits(*GENERAL, "flags", "st0") | VECTORS)
RESULTS = bits("rax", "rdx", "xmm0", "xmm1", "st0")
INTEGER_ARGUMENTS = bits("rdi", "rsi", "rdx", "rcx", "r8", "r9")
ARGUMENTS = INTEGER_ARGUMENTS | bits("rax", "r10", *(f"xmm{number}" for number in range(8)))

_READS = (OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
_WRITES = (OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
# A compiler gives other instructions a destination whose old value does not matter, as in `pinsrq` or `or eax, -1`.
_NEEDS_DESTINATION = re.compile(r"v?(p?xor|p?add|adc|adox|p?sub|aes|sha|ro[lr]|p?s[hrl][rla]|imul|pmul|pshufb|neg).*")
_MERGES = re.compile(r"v(cvt|sqrt|round|rcp|rsqrt|pinsr|insert|mov[lh]).*")
_FACTORY = iced_x86.InstructionInfoFactory()


def _bit(register: int) -> int:
    full = RegisterExt.full_register(register)  # type: ignore[arg-type]
    name = REGISTER_NAMES[full].replace("zmm", "xmm")
    return BITS.get(name, 0)


_REGISTER_BITS = {number: _bit(number) for number in REGISTER_NAMES}
register_bit = _REGISTER_BITS.__getitem__


class Usage(NamedTuple):
    needs: int  # the instruction computes with these
    may_need: int  # it reads these, but compilers also do that with a register that holds nothing
    changes: int
    replaces: int  # nothing of the old value is left
    width: int  # of the widest vector register that it names


_KNOWN: dict[tuple[int, ...], Usage] = {}


def usage_of(instruction: iced_x86.Instruction) -> Usage:
    registers = map(instruction.op_register, range(instruction.op_count))
    addressing = instruction.memory_base, instruction.memory_index, instruction.op_mask, instruction.has_rep_prefix
    key = (instruction.code, *registers, *addressing, instruction.zeroing_masking, instruction.rflags_modified)
    return _KNOWN.get(key) or _KNOWN.setdefault(key, _usage_of(instruction))


def _usage_of(instruction: iced_x86.Instruction) -> Usage:
    name = MNEMONICS[instruction.mnemonic]
    if name in ("vzeroupper", "nop"):
        return Usage(0, 0, 0, 0, 0)
    reads = changes = replaces = 0
    for used in _FACTORY.info(instruction).used_registers():
        bit, size = _REGISTER_BITS[used.register], RegisterExt.size(used.register)
        if used.access in _READS:
            reads |= bit
        if used.access in _WRITES:
            changes |= bit
        if used.access == OpAccess.WRITE and size >= 4:
            replaces |= bit
    operands = [
        instruction.op_register(n) for n in range(instruction.op_count) if instruction.op_kind(n) == OpKind.REGISTER
    ]
    width = max((RegisterExt.size(each) for each in operands if RegisterExt.is_vector_register(each)), default=0)
    doubtful = 0
    if name in ("push", "syscall") or (len(operands) > 1 and operands[-1] == operands[-2] and name != "test"):
        doubtful = reads
    elif operands and _REGISTER_BITS[operands[0]] & changes and not _NEEDS_DESTINATION.fullmatch(name):
        doubtful = _REGISTER_BITS[operands[0]]
    if len(operands) > 1 and _MERGES.fullmatch(name):
        doubtful |= _REGISTER_BITS[operands[1]]
    if name.startswith("f"):  # st0 stands for all of the x87 stack, which is empty at each call
        reads, changes = reads | BITS["st0"], changes | BITS["st0"]
    if instruction.is_call_near or instruction.is_call_near_indirect:
        replaces |= BITS["st0"]
    flags = BITS["flags"]
    if instruction.rflags_read & ARITHMETIC_FLAGS and not name.startswith(("pushf", "syscall")):
        reads |= flags
    if instruction.rflags_modified & ARITHMETIC_FLAGS:
        changes, replaces = changes | flags, replaces | flags
    return Usage(reads & ~doubtful, reads & doubtful, changes, replaces, width)
