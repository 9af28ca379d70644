"""What each instruction of the added code does. One that is not listed here fails the proof."""

from collections.abc import Collection, Mapping

from zeroize_analysis.elf.image import Image

from zeroize_rewrite._core.verify.breach import BreachError

from .bookkeeping import Floors
from .code import Argument, Decoded, Mem, Number, Place, Reg
from .state import BASE, HIGHEST_ADDRESS, LANE, RAX, RBP, RBX, RCX, RDX, RED_ZONE, RSP, Flags, SymbolicState, in_library
from .terms import (
    FALSE,
    ZERO,
    Statement,
    Sum,
    at_least,
    choice,
    either,
    equal,
    negation,
    quotient,
    remainder,
    unknown,
)

# What XSAVE stores: from the 512 bytes of FXSAVE to AVX-512 with protection keys, or that and AMX's tiles.
LEAST_AREA, LARGEST_AREA, AREA_WITH_TILES = 512, 2696, 11008
# FP_XSTATE_MAGIC1, which the kernel puts in each signal frame.
_SIGNAL_MAGIC = Number(0x46505853)
_TILE_STATE, _APX_STATE = 0b11 << 17, 1 << 19
_AREA = unknown("the size of the register area", LEAST_AREA, LARGEST_AREA)
_OSXSAVE, _HAS_AVX = 1 << 27, 1 << 28
_XCR0 = {16: 0b11, 32: 0b111, 64: 0b1110_0111}
_LEAST_VECTOR_BYTES = {"LEGACY": 16, "VEX": 32, "EVEX": 64}
_WITHOUT_EFFECT = ("nop", "endbr64", "lfence")
_ALIGNED_MOVES = ("movaps", "movdqa", "movdqa32", "movdqa64")
_MOVES = (*_ALIGNED_MOVES, "movups", "movdqu", "movdqu32", "movdqu64")
_XORS = ("xorps", "pxor", "pxord", "pxorq")
_OPPOSITES = {"ne": "e", "ae": "b", "a": "be", "ge": "l", "g": "le", "ns": "s"}


MUST_SWEEP = unknown("whether a mark has left its wipe to a sweep", 0, 1)


def peer_word(number: int) -> Sum:
    """Each member has two: its end and its size."""
    return unknown(("a word of the peers", number), 0, HIGHEST_ADDRESS)


def register_area(state: SymbolicState) -> Sum:
    if state.processor.has_amx:
        return Sum(AREA_WITH_TILES)
    return _AREA if state.processor.has_xsave else Sum(LEAST_AREA)


class Semantics:
    """The table of hints may hold anything at any time, but for a returning call's own floor, which `floors` gives.

    The stack holds the kernel's mark of a signal frame nowhere below `lowest_magic`, or nowhere at all if that is None.
    """

    def __init__(self, image: Image, data: int, promise_slots: Collection[int] = ()) -> None:
        segment = image.load_at(data)
        self._image, self._data = image, range(data, segment.address + segment.size if segment else data)
        self._variables: set[int] = set()
        self._table_start = self._data.stop
        self._promise_slots = promise_slots
        self.lowest_magic: Sum | None = None
        self.parameters: Mapping[str, Sum] = {}
        self.names: Mapping[Sum, Sum] = {}  # unknowns that stand for a value once a register gets it
        self.floors = Floors()
        self.peers = range(0)  # the words that say where the other members of a group lie
        self.must_sweep = -1  # the address of that variable, which any thread may set at any time

    def perform(self, state: SymbolicState, found: Decoded) -> None:
        """Any but a branch."""
        banks = {operand.bank for operand in found.operands if isinstance(operand, Reg)}
        if state.processor.vector_bytes < (64 if "mask" in banks else _LEAST_VECTOR_BYTES.get(found.encoding, 128)):
            raise BreachError("this processor does not have the instruction")
        if "other" in banks:
            raise _unmodelled()
        if found.name in _WITHOUT_EFFECT:
            return
        if "vector" in banks or found.name in ("vzeroall", "vzeroupper"):
            self._vector(state, found)
        elif "mask" in banks or found.name in ("fldz", "fstp"):
            _mask_or_x87(state, found)
        elif "extended" in banks:
            _clear_extended(state, found)
        elif found.name in ("cpuid", "xgetbv"):
            _ask_processor(state, found.name)
        else:
            self._general(state, found.name, found.operands)

    def condition(self, state: SymbolicState, code: str) -> Statement:
        if code in _OPPOSITES:
            return negation(self.condition(state, _OPPOSITES[code]))
        if code in ("be", "le"):
            return either(self.condition(state, code[0]), self.condition(state, "e"))
        operation, left, right, size = state.flags
        if (operation, code) == ("equality", "e"):
            return equal(left, 0)
        if operation in ("unknown", "equality") or (operation == "carry" and code != "b"):
            raise BreachError("it tests a flag that the proof does not know")
        if operation == "carry":
            return at_least(left, 1)
        half = 1 << 8 * size - 1
        if operation == "sub" and code in ("b", "e"):
            left, right = state.unsigned(left, size), state.unsigned(right, size)
            return equal(left, right) if code == "e" else at_least(right - 1, left)
        if operation != "add" and code == "l":  # adding half the range turns the signed order into the unsigned
            return at_least(state.unsigned(right + half, size) - 1, state.unsigned(left + half, size))
        if code == "b" and operation == "logic":
            return FALSE
        if code == "b":
            return at_least(state.unsigned(left, size) + state.unsigned(right, size), 2 * half)
        if code not in ("e", "s"):
            raise _unmodelled()
        result = state.unsigned(left - right if operation == "sub" else left + right, size)
        return equal(result, 0) if code == "e" else at_least(result, half)

    def value(self, state: SymbolicState, operand: Argument) -> Sum:
        """Right only in as many bytes as the operand has."""
        if isinstance(operand, Number):
            return (
                self.parameters[operand.parameter] * operand.sign + operand.value
                if operand.parameter
                else Sum(operand.value)
            )
        if isinstance(operand, Place):
            return BASE + operand.address
        if isinstance(operand, Mem):
            return self.load(state, self.address(state, operand), operand.size)
        if operand.bank != "general":
            raise _unmodelled()
        return state.general[operand.number]

    def address(self, state: SymbolicState, operand: Mem) -> Sum:
        total = self.value(state, operand.displacement)
        for register, scale in ((operand.base, 1), (operand.index_register, operand.scale)):
            if register and register.size != 8:
                raise _unmodelled()
            if register:
                total += self.value(state, register) * scale
        return total

    def push(self, state: SymbolicState, value: Sum) -> None:
        state.general[RSP] -= 8
        self.store(state, state.general[RSP], 8, value)

    def pop(self, state: SymbolicState) -> Sum:
        state.general[RSP] += 8
        return self.load(state, state.general[RSP] - 8, 8)

    def load(self, state: SymbolicState, address: Sum, size: int) -> Sum:
        offset = in_library(_public(address))
        if offset is None:
            return state.read(state.unsigned(address), size)
        if offset.terms:
            self._check_table(offset, size)
            if size == 4:
                return self.floors.own
            state.floors += (state.fresh(False),)
            return state.floors[-1]
        if size == 8 and offset.constant in self.peers:
            return peer_word(self.peers.index(offset.constant))
        if size == 1 and offset.constant == self.must_sweep:
            return Sum(1) if state.has_set_must_sweep else MUST_SWEEP
        if offset.constant in self._data:
            return self._variable(state, offset.constant, size)
        if self._image.is_constant(offset.constant) and offset.constant not in self._image.relocations:
            return Sum(int.from_bytes(self._image.read(offset.constant, size), "little"))
        if offset.constant in self._promise_slots:  # the word that it points to is modelled in the slot itself
            return ZERO if not state.processor.is_under_run else address if size == 8 else Sum(1)
        return unknown(("slot", offset.constant, size), 0, (1 << 8 * size) - 1)

    def store(self, state: SymbolicState, address: Sum, size: int, value: Sum) -> None:
        offset = in_library(_public(address))
        if offset is None:
            state.write(state.unsigned(address), size, value)
        elif value.is_secret:
            raise BreachError("it stores the function's data off the stack")
        elif offset.terms:
            self._check_table(offset, size)
            state.floors += (value,) if size == 8 else ()
        elif (offset.constant, size, value) == (self.must_sweep, 1, Sum(1)):
            state.has_set_must_sweep = True
        else:
            self._variable(state, offset.constant, size)
            rest = (each for each in state.variables if each[0] != offset.constant)
            written = (offset.constant, size, state.unsigned(value, size))
            state.variables = tuple(sorted([*rest, written], key=lambda each: each[0]))

    def _variable(self, state: SymbolicState, address: int, size: int) -> Sum:
        self._variables.add(address + size)
        if not self._data.start <= address <= self._table_start - size or address & -8 in (
            *self.peers,
            self.must_sweep,
        ):
            raise BreachError("it writes outside the stack and its own variables")
        for start, length, value in state.variables:
            if start < address + size and address < start + length:
                if start != address or size != length:
                    raise _unmodelled()
                return value
        return ZERO

    def _check_table(self, offset: Sum, size: int) -> None:
        """The table is what computed addresses reach. It lies in the added data, after every variable."""
        low, high = offset.bounds
        self._table_start = min(self._table_start, low)
        if low < max(self._variables, default=self._data.start) or high + size > self._data.stop:
            raise BreachError("it may reach outside the table of hints")

    def _set(self, state: SymbolicState, operand: Argument, value: Sum) -> None:
        if isinstance(operand, Mem):
            self.store(state, self.address(state, operand), operand.size, value)
        elif not isinstance(operand, Reg):
            raise _unmodelled()
        elif operand.size >= 4:
            state.general[operand.number] = (
                self.names.get(value, value) if operand.size == 8 else state.unsigned(value, 4)
            )
        else:
            old, modulus = state.general[operand.number], 1 << 8 * operand.size
            state.general[operand.number] = quotient(old, modulus) * modulus + remainder(value, modulus)

    def _general(self, state: SymbolicState, name: str, operands: tuple[Argument, ...]) -> None:
        match name, operands:
            case "mov", (target, source):
                self._set(state, target, self.value(state, source))
            case "movzx", (target, Reg() | Mem() as source):
                self._set(state, target, state.unsigned(self.value(state, source), source.size))
            case "movsx" | "movsxd", (target, Reg() | Mem() as source):
                low = state.unsigned(self.value(state, source), source.size)
                self._set(state, target, sign_extended(low, source.size))
            case "lea", (target, Mem() as source):
                self._set(state, target, self.address(state, source))
            case "push", (Number() | Reg(size=8) | Mem(size=8) as source,):
                self.push(state, self.value(state, source))
            case "pop", (Reg(size=8) | Mem(size=8) as target,):
                self._set(state, target, self.pop(state))
            case "lock cmpxchg", (Mem(size=8) as hint, Reg() as floor) if in_library(self.address(state, hint)):
                self._set(state, hint, self.value(state, floor))  # or else ZF is clear, and the call is counted anew
                state.general[RAX], state.flags = state.fresh(False), Flags("equality", state.fresh(False, 1))
            case "pushfq", ():
                self.push(state, unknown("the flags", is_secret=True))
            case "popfq", ():
                self.pop(state)
                state.flags = Flags("unknown")
            case "leave", ():
                state.general[RSP] = state.general[RBP]
                state.general[RBP] = self.pop(state)
            case "cmp", (Mem(size=4) as place, magic) if magic == _SIGNAL_MAGIC:  # public by declaration
                address, differs = state.unsigned(_public(self.address(state, place))), Sum(1)
                if self.lowest_magic is not None:
                    differs = state.fresh(False, 1)
                    state.assume(either(at_least(differs, 1), at_least(address, self.lowest_magic)))
                state.flags = Flags("equality", differs)
            case "bt", (Reg() as source, Number(bit, "")):
                state.flags = Flags(
                    "carry", remainder(quotient(self.value(state, source), 1 << bit % (8 * source.size)), 2)
                )
            case "bts", (Mem(size=8) as word, Number()):
                self._set(state, word, state.fresh(self.value(state, word).is_secret))
                state.flags = Flags("unknown")
            case "stc" | "clc", ():
                state.flags = Flags("carry", Sum(1 if name == "stc" else 0))
            case "xchg", (Reg("general", number, 8) as first, Reg("general") as second):
                state.general[number], state.general[second.number] = (
                    state.general[second.number],
                    state.general[number],
                )
                if first == second and number == RBX and state.processor.is_valgrind:  # its client request
                    state.general[RDX] = Sum(1)
            case _, (target, source) if name.startswith("cmov"):
                chosen = choice(self.condition(state, name[4:]), self.value(state, source), self.value(state, target))
                self._set(state, target, chosen)
            case _, (target,) if name.startswith("set"):
                self._set(state, target, choice(self.condition(state, name[3:]), Sum(1), ZERO))
            case _, (Reg() | Mem() as target, *rest):
                values = [self.value(state, operand) for operand in (target, *rest)[-2:]]
                result, state.flags = _arithmetic(state, name, values[0], values[-1], target.size)
                if name not in ("cmp", "test"):
                    self._set(state, target, result)
            case _:
                raise _unmodelled()

    def _vector(self, state: SymbolicState, found: Decoded) -> None:
        vectors, is_legacy = [*state.others.vectors], found.encoding == "LEGACY"
        name = found.name if is_legacy else found.name[1:]

        def put(target: Reg, lanes: tuple[Sum, ...]) -> None:
            old = vectors[target.number]
            above = old[16 // LANE :] if is_legacy else ()
            vectors[target.number] = lanes + (ZERO,) * (len(old) - len(lanes) - len(above)) + above

        match name, found.operands:
            case "zeroall" | "zeroupper", ():
                for number in range(16):
                    put(Reg("vector", number, 16), vectors[number][: 0 if name == "zeroall" else 16 // LANE])
            case _, (Reg() as target, *_) if name in _XORS and found.operands[-1] == found.operands[-2]:
                put(target, ())
            case _, (Reg() as target, Reg() as source) if name in _MOVES:
                put(target, vectors[source.number][: source.size // LANE])
            case _, (Mem() as place, Reg()) if name in _MOVES:
                self.store_zeros(state, found, self.address(state, place), Sum(place.size))
            case "movq", (Reg("vector") as target, Reg("vector") as source):
                put(target, vectors[source.number][: 8 // LANE])
            case "movd", (Reg("vector") as target, Reg("general") as source):
                put(target, (state.unsigned(state.general[source.number], LANE),))
            case "movd", (Reg("general") as target, Reg("vector") as source):
                state.general[target.number] = vectors[source.number][0]
            case _:
                raise _unmodelled()
        state.others = state.others._replace(vectors=tuple(vectors))

    def store_zeros(self, state: SymbolicState, found: Decoded, low: Sum, length: Sum) -> None:
        """As a run of stores like `found` does, side by side."""
        source = found.operands[1]
        assert isinstance(source, Reg)
        if state.processor.vector_bytes < _LEAST_VECTOR_BYTES[found.encoding]:
            raise BreachError("this processor does not have the instruction")
        if source.bank == "general":
            is_zero = state.is_same(state.general[source.number], ZERO)
        else:
            is_zero = all(lane == ZERO for lane in state.others.vectors[source.number][: source.size // LANE])
        if not is_zero or in_library(low) is not None:
            raise BreachError("it wipes with something else than zero, or wipes the library")
        low = state.unsigned(_public(low))
        if found.name.removeprefix("v") in _ALIGNED_MOVES:
            state.require(equal(remainder(low, source.size), 0), "the store may be misaligned")
        state.require(at_least(low + RED_ZONE, state.general[RSP]), "it may wipe below the red zone")
        state.fill(low, low + length)


def is_plain_store(found: Decoded) -> bool:
    is_move = found.name == "mov" or found.name.removeprefix("v") in _MOVES
    return is_move and isinstance(found.operands[0], Mem) and isinstance(found.operands[1], Reg)


def sign_extended(low: Sum, size: int) -> Sum:
    return low - quotient(low, 1 << 8 * size - 1) * (1 << 8 * size)


def _public(address: Sum) -> Sum:
    if address.is_secret:
        raise BreachError("an address depends on the function's data")
    return address


def _unmodelled() -> BreachError:
    return BreachError("the proof has no model of this instruction")


def _arithmetic(state: SymbolicState, name: str, left: Sum, right: Sum, size: int) -> tuple[Sum, Flags]:
    if name in ("add", "sub", "cmp"):
        return left + right if name == "add" else left - right, Flags(
            "add" if name == "add" else "sub", left, right, size
        )
    if name == "neg":
        return left * -1, Flags("sub", ZERO, left, size)
    if name == "not":
        return left * -1 - 1, state.flags
    if name in ("and", "test", "or", "xor"):
        result = _bitwise(state, name, left, right, size)
        return result, Flags("logic", result, ZERO, size)
    if name in ("inc", "dec"):
        return left + (1 if name == "inc" else -1), Flags("unknown")
    if right.terms or (name != "imul" and not 0 < right.constant < 8 * size):
        raise _unmodelled()
    if name in ("imul", "shl"):
        return left * (right.constant if name == "imul" else 1 << right.constant), Flags("unknown")
    if name == "shr":
        return quotient(state.unsigned(left, size), 1 << right.constant), Flags("unknown")
    if name == "rol":
        return state.fresh(left.is_secret), Flags("unknown")
    raise _unmodelled()


def _bitwise(state: SymbolicState, name: str, left: Sum, right: Sum, size: int) -> Sum:
    if left == right:
        return ZERO if name == "xor" else left
    if right.terms:
        return state.fresh(left.is_secret or right.is_secret)
    modulus = 1 << 8 * size
    mask = right.constant % modulus
    if not left.terms:
        both = Sum(left.constant & mask)
    elif mask & (mask + 1) == 0:
        both = left - quotient(left, mask + 1) * (mask + 1)
    elif (unit := modulus - mask) & (unit - 1) == 0:
        both = quotient(left, unit) * unit
    else:
        return state.fresh(left.is_secret)
    return {"or": left + mask - both, "xor": left + mask - both * 2}.get(name, both)


def _mask_or_x87(state: SymbolicState, found: Decoded) -> None:
    others, operands = state.others, found.operands
    if found.name.startswith("kxor") and isinstance(operands[0], Reg) and operands[1] == operands[2]:
        masks = tuple(ZERO if number == operands[0].number else old for number, old in enumerate(others.masks))
        state.others = others._replace(masks=masks)
    elif found.name == "fldz" and others.x87_pushed < len(others.x87):
        top = len(others.x87) - 1 - others.x87_pushed
        x87 = (*others.x87[:top], ZERO, *others.x87[top + 1 :])
        state.others = others._replace(x87=x87, x87_pushed=others.x87_pushed + 1)
    elif found.name == "fstp" and others.x87_pushed and isinstance(operands[0], Reg) and operands[0].number == 0:
        state.others = others._replace(x87_pushed=others.x87_pushed - 1)
    else:
        raise _unmodelled()


def _clear_extended(state: SymbolicState, found: Decoded) -> None:
    target = found.operands[0]
    if not state.processor.has_apx or not isinstance(target, Reg):
        raise BreachError("this processor does not have the instruction")
    extended = tuple(ZERO if number == target.number else old for number, old in enumerate(state.others.extended))
    state.others, state.flags = state.others._replace(extended=extended), Flags("unknown")


def _ask_processor(state: SymbolicState, name: str) -> None:
    """A feature that no kind of processor here has reads as absent."""
    processor, general = state.processor, state.general
    leaf, part = state.unsigned(general[RAX], 4), state.unsigned(general[RCX], 4)
    if name == "xgetbv":
        if not processor.has_xsave or not (part == ZERO or (part == Sum(1) and processor.has_amx)):
            raise BreachError("this processor does not have the instruction")
        enabled = _XCR0[processor.vector_bytes] | (_TILE_STATE if processor.has_amx else 0)
        enabled |= _APX_STATE if processor.has_apx else 0
        general[RAX], general[RDX] = Sum(enabled) if part == ZERO else state.fresh(False, enabled), ZERO
        return
    if leaf.terms or (leaf != Sum(1) and part.terms):
        raise _unmodelled()
    general[RAX] = general[RBX] = general[RCX] = general[RDX] = ZERO
    if leaf == Sum(1):
        general[RCX] = Sum((_OSXSAVE if processor.has_xsave else 0) | (_HAS_AVX if processor.has_avx else 0))
    elif leaf == Sum(13) and part == ZERO and processor.has_xsave:
        general[RBX] = register_area(state)
