"""Checks each routine that keeps the hints and the trail against its contract, whatever the tables hold.

It follows every path with a range for each register, so it takes milliseconds where z3 would take minutes. Calls are
followed into, and paths are kept apart while the carry or the zero flag tells them apart.
"""

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from zeroize_analysis.elf.image import Image
from zeroize_analysis.x86_64.decode import NAMES, RAX, RBP, RDX, RSI, RSP
from zeroize_patches.x86_64 import memory

from zeroize_rewrite._core.manifest import Manifest

from .breach import BreachError
from .contracts import CONTRACTS, GRANULES, Contract
from .proof.code import AddedCode, Argument, Decoded, Mem, Number, Place, Reg, cycles

_TOP = (1 << 64) - 1
_MOST_STEPS_A_NODE = 200
_UNKNOWN, _SECRET = -1, -2  # a flag is one of these, 0 or 1
_TESTS = {"b": (1, None), "e": (None, 1), "a": (0, 0)}  # the carry and the zero flag with which each holds
_OPPOSITES = {"ae": "b", "ne": "e", "be": "a"}
_OTHER_TESTS = ("l", "le", "g", "ge", "s", "ns")
_OTHER_ARITHMETIC = ("or", "xor", "neg", "xadd", "cmpxchg")
_BY_A_CONSTANT = ("rol", "bt", "bts", "btr")
_SET_ALL_FLAGS = ("add", "sub", "cmp", "neg", "and", "or", "xor", "test", "xadd", "cmpxchg")
_ONLY_FLAGS = ("cmp", "test", "bt")


class Value(NamedTuple):
    """From `low` to `high` past a base. With none it is a public number, and with a register's name it is secret."""

    base: str = ""
    low: int = 0
    high: int = _TOP

    @property
    def is_secret(self) -> bool:
        return self.base == "secret" or self.base in NAMES


_PUBLIC, _ANY_SECRET = Value(), Value("secret")
_SHIFT = Value("to the leader's table", 0, 0)
_POINTERS = ("stack", "frame", "library", "table")


class Node(NamedTuple):
    places: tuple[int, ...]  # each open call's return address, then the next instruction
    carry: int
    zero: int


# By register, and by word: a base and an offset from it. A word that is missing must not be read.
State = dict[int | tuple[str, int], Value]


def bookkeeping_runs(hardened: Image, manifest: Manifest) -> Iterator[tuple[str, Callable[[], None]]]:
    code = AddedCode(hardened, manifest.code, manifest)
    for name, contract in CONTRACTS.items():
        yield f"the routine {name}", partial(_Checker(code, manifest, contract).check, code.bookkeeping[name])


class _Checker:
    def __init__(self, code: AddedCode, manifest: Manifest, contract: Contract) -> None:
        self._code, self._contract, self._variables = code, contract, memory.addresses(manifest.data)
        self._follows_leader = manifest.settings.follows_leader
        self._first: State = {number: Value(name, 0, 0) for number, name in enumerate(NAMES[:16])}
        self._first |= {number: Value(f"public {NAMES[number]}", 0, 0) for number in contract.reads}
        self._first |= {("stack", at): _PUBLIC for at in range(8, 8 + contract.pushed, 8)}
        self._first |= {("frame", -at): _PUBLIC for at in contract.frame_reads} | {RSP: Value("stack", 0, 0)}
        if contract.frame_reads or contract.frame_writes:
            self._first[RBP] = Value("frame", 0, 0)
        if contract.takes_hint:
            self._first |= {RDX: Value("table", 0, 0), RSI: Value("", 0, GRANULES - 1)}
        self._states: dict[Node, State] = {}
        self._following: dict[Node, set[Node]] = {}
        # For each step from one node to the next: the registers that it may change, and which way if that is known.
        self._moves: dict[tuple[Node, Node], dict[int, int | None]] = {}

    def check(self, start: int) -> None:
        if any(self._code.bookkeeping[name] != self._variables[name] for name in ("hints", "peer_0", "must_sweep")):
            raise BreachError("the manifest has another place for its variables")
        pending, steps = [Node((start,), _SECRET, _SECRET)], 0
        self._states[pending[0]] = self._first
        while pending:
            node, steps = heapq.heappop(pending), steps + 1
            try:
                if node.places[-1] not in self._code or steps > _MOST_STEPS_A_NODE * len(self._states):
                    raise BreachError("it may not return")
                for after, state, moves in self._step(node, dict(self._states[node])):
                    self._following.setdefault(node, set()).add(after)
                    known = self._moves.setdefault((node, after), moves)
                    known |= {
                        number: None for number in {*known, *moves} if known.get(number, 2) != moves.get(number, 2)
                    }
                    if self._join(node, after, state) and after not in pending:
                        heapq.heappush(pending, after)
            except BreachError as breach:
                raise BreachError(f"{breach}: {self._code.text(node.places[-1])}") from None
        self._check_ends(self._following)

    def _join(self, node: Node, after: Node, state: State) -> bool:
        """Gives whether the state at `after` has grown. At a jump back it grows in leaps."""
        if (old := self._states.get(after)) is not None:
            leaps = after.places <= node.places and len(after.places) == len(node.places)
            state = {key: _joined(old[key], state[key], leaps) for key in old.keys() & state.keys()}
        self._states[after] = state
        return state != old

    def _check_ends(self, graph: dict[Node, set[Node]]) -> None:
        """In each cycle some register moves only one way. Without the steps that move it, the same holds again."""
        for cycle in cycles(graph):
            steps = {(at, to): self._moves[at, to] for at in cycle for to in graph[at] & cycle}
            for number in range(16):
                if {moves[number] for moves in steps.values() if number in moves} in ({-1}, {-1, 0}, {1}):
                    break
            else:
                raise BreachError(f"a loop may not end: {self._code.text(min(cycle).places[-1])}")
            self._check_ends({at: {to for to in graph[at] & cycle if not steps[at, to].get(number)} for at in cycle})

    def _step(self, node: Node, state: State) -> Iterator[tuple[Node, State, dict[int, int | None]]]:
        *calls, place = node.places
        found = self._code.at(place)
        name, operands, onward = found.name.removeprefix("lock "), found.operands, (*calls, place + found.size)
        moves: dict[int, int | None] = {RSP: None}
        if name == "ret":
            popped = 8 + sum(each.value for each in operands if isinstance(each, Number))
            if calls:
                self._return_from_call(state, calls[-1], popped)
                yield node._replace(places=tuple(calls)), state, moves
            else:
                self._check_return(node, state, popped)
        elif name == "call" and found.target is not None:
            self._push(state, Value("library", onward[-1], onward[-1]))
            yield node._replace(places=(*onward, found.target)), state, moves
        elif name.startswith("j") and found.target is not None:
            for is_taken in (True,) if name == "jmp" else _outcomes(node, name[1:]):
                yield node._replace(places=(*calls, found.target) if is_taken else onward), state, {}
        elif name in ("stc", "clc"):
            yield Node(onward, name == "stc", _SECRET if node.zero == _SECRET else _UNKNOWN), state, {}
        elif name in ("push", "pop", "mov", "movzx", "lea") or name.startswith("cmov"):
            self._move(node, state, name, operands)
            written = operands[0] if name != "push" else None
            yield (
                node._replace(places=onward),
                state,
                moves | ({written.number: None} if isinstance(written, Reg) else {}),
            )
        else:
            yield from self._compute(node, found._replace(name=name), state, onward)

    def _return_from_call(self, state: State, back: int, popped: int) -> None:
        if self._load(state, state[RSP], 8) != Value("library", back, back):
            raise BreachError("it does not return to its caller")
        state[RSP] = _plus(state[RSP], _exactly(popped))

    def _check_return(self, node: Node, state: State, popped: int) -> None:
        contract = self._contract
        if state[RSP] != self._first[RSP] or popped != 8 + contract.pushed:
            raise BreachError("it does not return to its caller")
        for number, name in enumerate(NAMES[:16]):
            is_kept = state[number] == self._first[number] and state[number].low == state[number].high
            if state[number].is_secret if number in contract.clobbers else not is_kept:
                raise BreachError(
                    f"it changes {name}" if number not in contract.clobbers else f"{name} may stay secret"
                )
        if contract.gives_carry and node.carry == _SECRET:
            raise BreachError("the carry flag depends on the function's data")
        is_hint = state[RDX] == Value("table", 0, 0) and _number(state[RSI], 8).high < GRANULES
        if contract.gives_hint and node.carry != 1 and not is_hint:
            raise BreachError("it may lead outside its tables")

    def _move(self, node: Node, state: State, name: str, operands: tuple[Argument, ...]) -> None:
        target, source = operands[0], operands[-1]
        if name == "push":
            if _size(source) != 8:
                raise _unmodelled()
            return self._push(state, self._get(state, source))
        if name == "pop":
            value, state[RSP] = self._load(state, state[RSP], _size(target)), _plus(state[RSP], _exactly(_size(target)))
        elif name == "lea" and isinstance(source, Mem):
            value = self._address(state, source)
        else:
            value = self._get(state, source)
        if name.startswith("cmov"):
            _outcomes(node, name[4:])
            value = _joined(value, self._get(state, target))
        return self._set(state, target, value)

    def _compute(
        self, node: Node, found: Decoded, state: State, onward: tuple[int, ...]
    ) -> Iterator[tuple[Node, State, dict[int, int | None]]]:
        name, operands = found.name, found.operands
        if not operands:
            raise _unmodelled()
        target, size = operands[0], _size(operands[0])
        if name == "xor" and operands[1] == target:
            name, left, right = "and", _exactly(0), _exactly(0)
        else:
            left, right = (self._get(state, each, size) for each in (target, *operands)[-2:])
        if left.is_secret or right.is_secret or (name == "cmpxchg" and state[RAX].is_secret):
            raise BreachError("it computes with the function's data")
        others = [RAX] if name == "cmpxchg" else [each.number for each in operands[1:] if isinstance(each, Reg)]
        others = others if name in ("cmpxchg", "xadd") else []
        if name == "add" and right == _SHIFT and left == self._own_table():
            results = [_Result(Value("table", 0, 0))]
        else:
            results = _results(name, left, right, size)
        for result in results:
            after, moves = state | dict.fromkeys(others, _PUBLIC), dict[int, int | None].fromkeys(others)
            if name not in _ONLY_FLAGS:
                self._set(after, target, result.value)
            if isinstance(target, Reg):
                is_whole = _number(state[target.number], 8).high >> 8 * size == 0 and not state[target.number].base
                if name not in _ONLY_FLAGS:
                    moves[target.number] = result.direction if is_whole or size == 8 else None
                elif name == "cmp" and is_whole:
                    after[target.number] = result.value
            stays_secret = name not in _SET_ALL_FLAGS and node.zero == _SECRET
            yield Node(onward, result.carry, _SECRET if stays_secret else result.zero), after, moves

    def _own_table(self) -> Value:
        return Value("library", self._variables["hints"], self._variables["hints"])

    def _address(self, state: State, operand: Mem) -> Value:
        total = self._get(state, operand.displacement)
        if total == self._own_table() and not self._follows_leader:
            total = Value("table", 0, 0)
        for register, scale in ((operand.base, 1), (operand.index_register, operand.scale)):
            if register:
                value = self._get(state, register)
                if value.is_secret:
                    raise BreachError("an address depends on the function's data")
                if register.size != 8:
                    raise _unmodelled()
                total = _plus(total, value if scale == 1 else _times(_number(value, 8), scale, 8))
        return total

    def _get(self, state: State, operand: Argument, size: int = 8) -> Value:
        if isinstance(operand, Number):
            return _exactly(operand.value % (1 << 8 * size))
        if isinstance(operand, Place):
            return Value("library", operand.address, operand.address)
        if isinstance(operand, Mem):
            return self._load(state, self._address(state, operand), operand.size)
        if operand.bank != "general":
            raise _unmodelled()
        return state[operand.number] if operand.size == 8 else _number(state[operand.number], operand.size)

    def _set(self, state: State, operand: Argument, value: Value) -> None:
        if isinstance(operand, Mem):
            self._store(state, self._address(state, operand), operand.size, value)
        elif isinstance(operand, Reg) and operand.bank == "general" and operand.size >= 4 and operand.number != RSP:
            state[operand.number] = value if operand.size == 8 else _number(value, 4)
        else:
            raise _unmodelled()

    def _push(self, state: State, value: Value) -> None:
        state[RSP] = _plus(state[RSP], _exactly(-8 & _TOP))
        self._store(state, state[RSP], 8, value)

    def _load(self, state: State, address: Value, size: int) -> Value:
        shift = self._variables["to_shared_hints"]
        if address == Value("library", shift, shift) and size == 8:
            return _SHIFT
        if _is_in_tables(address, size):
            return _number(_PUBLIC, size)
        word = state.get((address.base, address.low)) if address.low == address.high else None
        if word is None or size > 8 or (address.base == "stack" and address.low < state[RSP].high):
            raise BreachError("it may read outside its tables and its own stack")
        return word if size == 8 else _number(word, size)

    def _store(self, state: State, address: Value, size: int, value: Value) -> None:
        base, low, high = address
        is_own = base == "stack" and max(-self._contract.stack, state[RSP].high) <= low < 0
        if _is_in_tables(address, size) or (base == "frame" and -low in self._contract.frame_writes):
            if value.is_secret:
                raise BreachError("it stores the function's data off the stack")
            is_own = base == "frame"
            if not is_own:
                return
        if not is_own or low != high or low % 8 or size != 8:
            raise BreachError("it may write outside its tables and the stack that it may use")
        state[base, low] = value


class _Result(NamedTuple):
    value: Value  # for `cmp`, what is then known of its first operand
    carry: int = _UNKNOWN
    zero: int = _UNKNOWN
    direction: int | None = None  # -1 or 1 if it must fall or rise, and 0 if it cannot rise


def _results(name: str, left: Value, right: Value, size: int) -> list[_Result]:
    if name == "add" and size == 8 and {left.base, right.base} & {*_POINTERS}:
        return [_Result(_plus(left, right))]
    left, right, most = _number(left, size), _number(right, size), (1 << 8 * size) - 1
    anything = Value("", 0, most)
    if name in ("cmp", "sub"):
        cases = [
            _Result(left._replace(high=min(left.high, right.high - 1)), 1, 0),
            _Result(Value("", max(left.low, right.low), min(left.high, right.high)), 0, 1),
            _Result(left._replace(low=max(left.low, right.low + 1)), 0, 0),
        ]
        cases = [case for case in cases if case.value.low <= case.value.high]
        return cases if name == "cmp" else [_subtracted(case, right, anything) for case in cases]
    if name == "add" and left.high + right.high <= most:
        return [_Result(_plus(left, right), direction=1 if right.low else None)]
    if name == "and":
        return [_Result(Value("", 0, min(left.high, right.high)), direction=0)]
    if name in ("imul", "shl", "shr") and right.low == right.high and (name == "imul" or 0 < right.low < 8 * size):
        if name == "shr":
            return [_Result(Value("", left.low >> right.low, left.high >> right.low))]
        return [_Result(_times(left, right.low if name == "imul" else 1 << right.low, size))]
    if name in ("add", "imul", "test", *_OTHER_ARITHMETIC) or (
        name in _BY_A_CONSTANT and 0 < right.low <= right.high < 8 * size
    ):
        return [_Result(anything)]
    raise _unmodelled()


def _subtracted(case: _Result, right: Value, anything: Value) -> _Result:
    if case.carry:
        return case._replace(value=anything)
    low, high = max(case.value.low - right.high, 1 - case.zero), 0 if case.zero else case.value.high - right.low
    return case._replace(value=Value("", low, high), direction=-1 if right.low else None)


def _outcomes(node: Node, code: str) -> set[bool]:
    """Whether a condition may hold, and may not."""
    if node.carry == _SECRET or (node.zero == _SECRET and code not in ("b", "ae")):
        raise BreachError("a branch depends on the function's data")
    if code in _OPPOSITES:
        return {not each for each in _outcomes(node, _OPPOSITES[code])}
    if code in _OTHER_TESTS:
        return {False, True}
    if code not in _TESTS:
        raise _unmodelled()
    pairs = [(flag, wanted) for flag, wanted in zip(node[1:], _TESTS[code], strict=True) if wanted is not None]
    if any(flag == 1 - wanted for flag, wanted in pairs):
        return {False}
    return {True} if all(flag == wanted for flag, wanted in pairs) else {False, True}


def _is_in_tables(address: Value, size: int) -> bool:
    return address.base == "table" and address.low >= memory.CLOCK_AT and address.high + size <= memory.TABLES_END


def _exactly(number: int) -> Value:
    return Value("", number, number)


def _size(operand: Argument) -> int:
    return operand.size if isinstance(operand, Reg | Mem) else 8


def _number(value: Value, size: int) -> Value:
    """What is known of its low `size` bytes."""
    if value.is_secret:
        return _ANY_SECRET
    return value if not value.base and not value.high >> 8 * size else Value("", 0, (1 << 8 * size) - 1)


def _plus(left: Value, right: Value) -> Value:
    if right.base in _POINTERS:
        left, right = right, left
    _, low, high = _number(right, 8)
    if low >> 63:  # a negative step
        low, high = low - _TOP - 1, high - _TOP - 1
    if left.base in _POINTERS:
        return Value(left.base, left.low + low, left.high + high) if high - low < _TOP else _PUBLIC
    left = _number(left, 8)
    low, high = left.low + low, left.high + high
    return Value("", low, high) if low >= 0 and high <= _TOP else _PUBLIC


def _times(value: Value, factor: int, size: int) -> Value:
    return _number(Value("", value.low * factor, value.high * factor), size)


def _joined(old: Value, new: Value, leaps: bool = False) -> Value:
    if old.base != new.base:
        return _ANY_SECRET if old.is_secret or new.is_secret else _PUBLIC
    low, high = min(old.low, new.low), max(old.high, new.high)
    if leaps and not old.base:
        low, high = low if low == old.low else 0, high if high == old.high else (1 << high.bit_length()) - 1
    return Value(old.base, low, high)


def _unmodelled() -> BreachError:
    return BreachError("the check has no model of this instruction")
