"""Runs integer x86-64 code on memory that is cheap to copy and compare. Each run of instructions becomes a function."""

from types import SimpleNamespace

from zeroize_rewrite._core.verify.proof.code import AddedCode, Mem, Place, Reg

WORD = (1 << 64) - 1
# The flags follow the sixteen general registers.
CARRY, ZERO, LESS, SIGN = (f"r[{number}]" for number in range(16, 20))
REGISTERS = 20
_HOLDS = {"b": CARRY, "e": ZERO, "l": LESS, "s": SIGN, "be": f"{CARRY} or {ZERO}", "le": f"{LESS} or {ZERO}"}
_OPPOSITES = {"ae": "b", "ne": "e", "ge": "l", "ns": "s", "a": "be", "g": "le"}
_LOGIC = {"and": "&", "test": "&", "or": "|", "xor": "^"}
_BITS = {"bt": "a", "bts": "a | 1 << b", "btr": "a & ~(1 << b)"}
_ONLY_READ = ("cmp", "test", "bt")


class Interpreter:
    """`memory` has `load`, `store`, and `touch`, which is told of each operand in memory before anything changes."""

    def __init__(self, code, start, stops):
        segment = SimpleNamespace(address=start, file_size=len(code))
        self._code = AddedCode(SimpleNamespace(load_at=lambda _: segment, read=lambda *_: code), start)
        self._stops, self._blocks = stops, {}

    def run(self, place, registers, memory, most_blocks=20_000):
        """Gives the place at which it leaves the code, or comes to a stop."""
        blocks, load, store, touch = self._blocks, memory.load, memory.store, memory.touch
        for _ in range(most_blocks):
            if (block := blocks.get(place)) is None:
                if place not in self._code or place in self._stops:
                    return place
                block = blocks[place] = self._compile(place)
            place = block(registers, load, store, touch)
        raise TimeoutError

    def _compile(self, place):
        lines = ["def block(r, load, store, touch):"]
        while not lines[-1].startswith("return"):
            found = self._code.at(place)
            lines += _translate(found, place)
            place += found.size
            lines += [f"return {place}"] if place in self._stops else []
        exec("\n ".join(lines), names := {})
        return names["block"]


def _condition(code):
    return f"not ({_HOLDS[_OPPOSITES[code]]})" if code in _OPPOSITES else _HOLDS[code]


def _mask(size):
    return (1 << 8 * size) - 1


def _get(operand, size=8):
    if isinstance(operand, Reg):
        return f"r[{operand.number}]" if operand.size == 8 else f"(r[{operand.number}] & {_mask(operand.size)})"
    if isinstance(operand, Mem):
        return f"load(at, {operand.size})"
    return str(operand.address if isinstance(operand, Place) else operand.value & _mask(size))


def _set(operand, value):
    if isinstance(operand, Mem):
        return f"store(at, {operand.size}, ({value}) & {_mask(operand.size)})"
    kept = "" if operand.size >= 4 else f" | r[{operand.number}] & {~_mask(operand.size)}"
    return f"r[{operand.number}] = ({value}) & {_mask(operand.size)}{kept}"


def _translate(found, place):
    name, operands, lines = found.name.removeprefix("lock "), found.operands, []
    if name in ("nop", "endbr64", "lfence") or any(getattr(each, "bank", "") == "vector" for each in operands):
        return []
    for memory in (each for each in operands if isinstance(each, Mem)):
        parts = [
            f"{_get(register)} * {scale}"
            for register, scale in zip(memory[:2], (1, memory.scale), strict=True)
            if register
        ]
        lines.append(f"at = {' + '.join([_get(memory.displacement), *parts])} & {WORD}")
        is_torn = memory is operands[0] and len(operands) == 2 and found.name == name not in ("mov", *_ONLY_READ)
        lines += [] if name == "lea" else [f"touch(at, {place}, {is_torn})"]
    return lines + (_control(name, operands, place + found.size) or _compute(name, *operands))


def _control(name, operands, following):
    pop = ["a = load(r[4], 8)", "r[4] += 8"]
    if name == "ret":
        return [*pop, *(f"r[4] += {each.value}" for each in operands), "return a"]
    if name == "leave":
        return ["r[4] = r[5]", *pop, "r[5] = a"]
    if name == "pop":
        return [*pop, _set(operands[0], "a")]
    if name == "push":
        return [f"store(r[4] - 8, 8, {_get(operands[0])})", "r[4] -= 8"]
    if name == "call":
        return [f"a = {_get(operands[0])}", "r[4] -= 8", f"store(r[4], 8, {following})", "return a"]
    if name == "jmp":
        return [f"return {_get(operands[0])}"]
    if name.startswith("j"):
        return [f"return {_get(operands[0])} if {_condition(name[1:])} else {following}"]
    return [f"{CARRY} = {name == 'stc'}"] if name in ("stc", "clc") else []


def _compute(name, target, *sources):
    size, source = target.size, sources[-1] if sources else target
    bits, half, right = 8 * size, 1 << 8 * size - 1, _get(source, size)
    if name in ("mov", "movzx", "lea"):
        return [_set(target, "at" if name == "lea" else right)]
    if name.startswith("cmov"):
        return [_set(target, f"{right} if {_condition(name[4:])} else {_get(target)}")]
    lines = [f"a, b = {_get(sources[0] if len(sources) == 2 else target)}, {right}"]
    flags = f"{ZERO}, {SIGN} = c == 0, c >= {half}"
    subtract = [f"c = a - b & {_mask(size)}", f"{CARRY}, {LESS} = a < b, a ^ {half} < b ^ {half}", flags]
    add = [f"c = a + b & {_mask(size)}", f"{CARRY}, {LESS} = c < a, (a ^ {half}) + (b ^ {half}) < {2 * half}", flags]
    if name == "cmpxchg":
        accumulator = Reg("general", 0, size)
        outcome = [f"if {ZERO}: {_set(target, right)}", f"else: {_set(accumulator, 'b')}"]
        return [f"a, b = {_get(accumulator)}, {_get(target)}", *subtract, *outcome]
    if name in _LOGIC:
        lines += [f"c = a {_LOGIC[name]} b", flags, f"{CARRY}, {LESS} = False, {SIGN}"]
    elif name in _BITS:
        lines += [f"{CARRY}, c = bool(a >> b & 1), {_BITS[name]}"]
    else:  # a shift, a rotation or a product sets only the flags that the added code tests
        lines += {
            "add": add,
            "xadd": [*add, _set(source, "a")] if sources and isinstance(source, Reg) else [],
            "sub": subtract,
            "cmp": subtract,
            "neg": ["a = 0", *subtract],
            "xchg": ["c = b", _set(source, "a")] if isinstance(source, Reg) else [],
            "imul": ["c = a * b"],
            "shl": ["c = a << b"],
            "shr": ["c = a >> b", flags],
            "rol": [f"c = a << b | a >> {bits} - b"],
        }[name]
    return lines + ([] if name in _ONLY_READ else [_set(target, "c")])
