"""How many bytes of stack arguments a call passes, judged from the code that makes it.

A callee owns its stack arguments, so they are written anew after the previous call, from rsp upwards. A local variable
that lies there and is written in the same way is counted too.
"""

from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

from zeroize_analysis.elf.structures import align_up
from zeroize_analysis.facts import Instruction

from .decode import CALLEE_SAVED, RSP, Decoder, Operation, Register, operation
from .values import signed

_WORD = 8
_WIDEST_GAP = 32  # padding before an aligned argument
# Stands for a string instruction or a loop, with which a compiler copies a large struct into place.
_ANY_WORD = -(1 << 40)
# gcc copies a struct above this size by calling memcpy, which hides the copy.
COPIED_INLINE = 8192


class Written(NamedTuple):
    """The stack words that any path to one instruction has written. Offsets count from rsp."""

    words: frozenset[int] = frozenset()
    copies: frozenset[tuple[int, int]] = frozenset()  # registers that may point into the stack, with their offsets

    def arguments(self, limit: int) -> int | None:
        """The bytes of stack arguments, or None if that is not known. Only `limit` bytes can hold any."""
        if _ANY_WORD in self.words:
            return limit if limit <= COPIED_INLINE else None
        end = 0
        for offset in sorted(self.words):
            if 0 <= offset < limit and offset - end < (_WIDEST_GAP if end else 2 * _WORD):
                end = offset + _WORD
        return end


def written_before(
    decoder: Decoder, starts: Iterable[int], instructions: Container[int], ends: Collection[int]
) -> dict[int, Written]:
    """What is written before each instruction. `starts` must hold the targets of indirect jumps.

    `ends` are the calls and tail jumps that do not come back.
    """
    before: dict[int, Written] = {}
    pending = [(start, Written()) for start in starts]
    while pending:
        address, written = pending.pop()
        while address in instructions and (found := decoder.at(address)):
            if (old := before.get(address)) is not None:
                written = Written(written.words | old.words, written.copies | old.copies)
                if written == old:
                    break
            before[address], op = written, operation(found.mnemonic, found.text)
            written = _after(found, op, written)
            if op.name[0] == "j" and isinstance(op.operands[0], int) and address not in ends:
                pending.append((op.operands[0], written))
            if op.name in ("jmp", "ret", "ud2") or (op.name == "call" and address in ends):
                break
            address += found.size
    return before


def _after(instruction: Instruction, op: Operation, written: Written) -> Written:
    if op.name == "call":
        return Written(copies=frozenset(copy for copy in written.copies if copy[0] in CALLEE_SAVED))
    words, copies = written
    if instruction.mnemonic.startswith("rep") and op.name.startswith("movs"):
        words |= {_ANY_WORD}
    elif op.stores and op.memory:
        for offset in _offsets(op.memory.base, written):
            first = offset + op.memory.displacement
            stored = range(first - first % _WORD, align_up(first + op.memory.size, _WORD), _WORD)
            words = words.union([_ANY_WORD] if op.memory.indexed or offset == _ANY_WORD else stored)
    if op.writes:
        copies = frozenset(copy for copy in copies if copy[0] not in op.writes).union(_copies_made(op, written))
    if op.name in ("push", "pop"):
        words, copies = _moved(Written(words, copies), _WORD if op.name == "push" else -_WORD)
        return Written(words | {0} if op.name == "push" else words, copies)
    if op.name in ("sub", "add") and op.operands[0] == Register(RSP, 8) and isinstance(step := op.operands[1], int):
        return _moved(Written(words, copies), signed(step) if op.name == "sub" else -signed(step))
    return Written() if RSP in op.writes else Written(words, copies)


def _offsets(register: int | None, written: Written) -> list[int]:
    return [0] if register == RSP else [offset for number, offset in written.copies if number == register]


def _copies_made(op: Operation, written: Written) -> list[tuple[int, int]]:
    target, source = op.writes[0], op.operands[-1] if op.operands else None
    if target == RSP:
        return []
    if op.name == "mov" and isinstance(source, Register):
        return [(target, offset) for offset in _offsets(source.number, written)]
    if op.name == "lea" and op.memory and op.memory.base == RSP and not op.memory.indexed:
        return [(target, op.memory.displacement)]
    is_step = (op.name == "lea" and op.memory and op.memory.base == target) or op.name in ("add", "sub", "inc")
    return [(target, _ANY_WORD)] if is_step and _offsets(target, written) else []


def _moved(written: Written, distance: int) -> Written:
    def moved(offset: int) -> int | None:
        return offset if offset == _ANY_WORD else offset + distance if 0 <= offset + distance <= COPIED_INLINE else None

    words = frozenset(at for word in written.words if (at := moved(word)) is not None)
    return Written(words, frozenset((number, at) for number, old in written.copies if (at := moved(old)) is not None))
