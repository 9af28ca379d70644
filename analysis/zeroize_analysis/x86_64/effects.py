"""The transfer function of the walk: what an instruction that is not a branch does to registers and stack slots."""

from zeroize_analysis.elf.structures import DT
from zeroize_analysis.facts import Instruction, Problem

from .address_uses import AddressTracker
from .arguments import StackArguments
from .decode import (
    CALLEE_SAVED,
    IN_XMM6_TO_15,
    NAMES,
    R8,
    R9,
    R11,
    RAX,
    RBP,
    RCX,
    RIP,
    RSP,
    MemoryOperand,
    Operand,
    Operation,
    Register,
    operation,
)
from .stack_pointer import StackPointer
from .state import LostError, PathState
from .summary import Store
from .targets import Targets
from .values import (
    AT_ENTRY,
    ENTRY_BASE,
    Address,
    AtMost,
    Incoming,
    Loaded,
    Perhaps,
    Pointer,
    Sign,
    Stack,
    TableEntry,
    Vague,
    Value,
    address,
    is_on_stack,
    only,
    pointers_in,
    signed,
)

_POINTERS = (Address, Loaded)
_TOP_OF_STACK = MemoryOperand(RSP, None, False, 0, 8)
_XMM6_TO_15 = {f"xmm{number}" for number in range(6, 16)}
_UNDEFINED = tuple(Incoming(number) for number in (RAX, R11, *CALLEE_SAVED))
_UNSUPPORTED = {"enter", "retf", "retfq", "iret", "iretd", "iretq", "ljmp", "lcall", "sysenter", "pushf", "popf"}
_USING_STACK = {"push", "pushfq", "pop", "popfq", "leave", *_UNSUPPORTED}
_FOLLOWED = {"mov", "movabs", "movsxd", "lea", "xor", "add", "sub", "and", "xchg"}  # and each `cmov`
_LARGE_MODEL = "its address is computed, as in the large code model"
_MAX_INDIRECTIONS = 3  # a pointer that is loaded through more gets out
_MAX_ALIGNMENT = 1 << 20  # an `and` that may take more from rsp is a switch to another stack


class Effects:
    """Applies instructions to states, and gathers what they show about one function."""

    def __init__(self, targets: Targets, stack: StackPointer) -> None:
        self.targets, self.image, self.stack = targets, targets.image, stack
        self.addresses, self.arguments = AddressTracker(), StackArguments()
        self.undefined_inputs: dict[tuple[int, int], Problem] = {}  # by site and register
        self.saved: set[int] = set()  # registers whose incoming value the function has put somewhere
        self.pushed_scratch: set[int] = set()
        self.writes: set[int] = set()  # general registers
        self.written = 0  # watched registers, as bits
        self.needs_caller: Problem | None = None
        self.looks_like_data = self.uses_red_zone = self.rewrites_return = self.saves_xmm6_to_15 = False

    def apply(self, state: PathState, at: Instruction, op: Operation) -> None:
        name, operands, registers = op.name, op.operands, state.registers
        if op.writes:
            self.writes.update(op.writes)
        if op.watched:
            self.written |= op.watched
            state.register_effects = state.register_effects.after_writing(op.watched)
        if name in _USING_STACK:
            return self._use_stack(state, at, op)
        if name == "cdqe" and isinstance(registers[RAX], TableEntry):
            return None
        if name in ("cmp", "test"):
            self._compare(state, at, op)
        is_followed = name in _FOLLOWED or name.startswith("cmov")
        if is_followed and isinstance(target := operands[0], Register) and self._compute(state, at, op, target):
            return None

        value: Value = None
        if op.memory and self._access(state, at, op, op.memory):
            return None
        for number in op.reads:
            if name in ("mov", "movq", "vmovq"):
                self._note_saved(registers[number])
            elif number not in op.writes:  # or else a destination, such as that of `bsr`
                self._note_input(number, registers[number], at)
            if (read := registers[number]) is not None:
                self.arguments.lose(state, read, at.address)
                if name in ("div", "idiv") or (name == "and" and _is_coarse_mask(operands[-1])):
                    self.addresses.pin(read, at.address)
                self.use(read, at)
                value = Vague.ON_STACK if is_on_stack(read) else value
        if name in ("movq", "vmovq"):
            value = Vague.RELOADED
        elif name == "neg" and value is None:
            value = Sign.NEGATED
        for number in op.writes:
            self._set(state, at, number, value)
        return None

    def _use_stack(self, state: PathState, at: Instruction, op: Operation) -> None:
        name, operand = op.name, op.operands[0] if op.operands else "flags"
        if name in _UNSUPPORTED or getattr(operand, "size", 8) != 8:
            raise LostError(f"an unsupported `{name}`")
        if name == "leave":
            self._set(state, at, RSP, state.registers[RBP])
            self._pop(state, at, Register(RBP, 8))
        elif name in ("push", "pushfq"):
            self.push(state, at, operand)
        else:
            self._pop(state, at, operand)

    def _compare(self, state: PathState, at: Instruction, op: Operation) -> None:
        """A word is often loaded only to be tested, which lets nothing out."""
        for operand in op.operands:
            if isinstance(operand, Register) and isinstance(value := state.registers[operand.number], Loaded):
                self.addresses.follow(value)
            elif isinstance(operand, Register) and op.name == "test" and _is_coarse_mask(op.operands[-1]):
                self.addresses.pin(value, at.address)

    def use(self, value: Value, at: Instruction) -> None:
        """Notes that a value goes where the walk does not follow it."""
        if value is None:
            return
        if type(value) is not Stack:
            self.addresses.leak(value)
            if type(value) is Perhaps and value.is_frame_address:
                self.arguments.hide("it may use the address of its frame", at.address)
        elif value.base == ENTRY_BASE and value.offset >= 0 and value is not AT_ENTRY:
            self.arguments.hide("it takes the address of a stack argument", at.address)

    def _note_saved(self, value: Value) -> None:
        if type(value) is Incoming:
            self.saved.add(value.register)

    def _note_input(self, number: int, value: Value, at: Instruction) -> None:
        """Notes a read of the incoming rbp or r11, which the added code changes. It must hold on every path."""
        if type(value) is Incoming and value.register in (RBP, R11):
            problem = Problem(f"it takes an argument in {NAMES[value.register]}", at.address)
            self.undefined_inputs[at.address, number] = problem
        elif self.undefined_inputs:
            self.undefined_inputs.pop((at.address, number), None)

    def only_input_in(self, number: int) -> Problem | None:
        """The one instruction that reads an undefined register, if there is just one and it reads this register."""
        if [read for _, read in self.undefined_inputs] != [number]:
            return None
        return next(iter(self.undefined_inputs.values()))

    def read(self, state: PathState, at: Instruction, operand: Operand) -> Value:
        """The value of a 64-bit operand."""
        if isinstance(operand, Register):
            return state.registers[operand.number]
        if not isinstance(operand, MemoryOperand):
            return operand if isinstance(operand, int) else None
        base, offset = self._locate(state, at, operand)
        if isinstance(base, Stack):
            slot = self._touch(base.moved(offset), operand.size, at, writes=False)
            if slot not in state.slots:
                self.arguments.load_unknown(state, base.moved(offset), operand.size, at.address)
            return state.slots.get(slot, Vague.RELOADED)
        if isinstance(base, _POINTERS) and _indirections(base) < _MAX_INDIRECTIONS:
            return Loaded(base, offset)
        is_table = (
            self.image.is_fixed and operand.base is None and operand.indexed and operand.scale == operand.size == 8
        )
        if is_table and self.image.is_constant(operand.displacement):
            return TableEntry(operand.displacement, 0, width=8)
        self.use(base, at)
        return Vague.RELOADED if base is Vague.ON_STACK else None

    def push(self, state: PathState, at: Instruction, operand: Operand) -> None:
        # A realigned frame starts with a copy of the return address, which nothing depends on.
        copies_return = (
            isinstance(operand, MemoryOperand) and operand.base not in (RSP, RBP) and operand.displacement == -8
        )
        reason = self.needs_caller
        value = self.read(state, at, operand)
        if copies_return:
            self.needs_caller = reason
        self._note_saved(value)
        if isinstance(value, Incoming) and value.register in (RCX, R8, R9):
            self.pushed_scratch.add(value.register)
        if not isinstance(value, Incoming | Perhaps):  # that is a save, or padding
            self.addresses.leak(value)
        self.addresses.leaked |= pointers_in(value)
        self.arguments.save(state, value, at.address)
        top = self.stack.move(state, state.rsp.moved(-8))
        self._store(
            state, self._touch(top, 8, at, writes=True), 8, value if isinstance(value, (Incoming, Stack)) else None
        )

    def _pop(self, state: PathState, at: Instruction, operand: Operand) -> None:
        value = self.read(state, at, _TOP_OF_STACK)
        state.registers[RSP] = state.rsp.moved(8)
        if isinstance(operand, Register):
            self._set(state, at, operand.number, value)
        elif isinstance(operand, MemoryOperand):
            self.arguments.lose(state, value, at.address)
            self._access(state, at, operation(at.mnemonic, at.text), operand)

    def _compute(self, state: PathState, at: Instruction, op: Operation, target: Register) -> bool:
        """Applies an instruction whose result the walk follows, and returns False for any other."""
        name, source, old = op.name, op.operands[-1], state.registers[target.number]
        value: Value
        if name in ("mov", "movsxd") and isinstance(source, MemoryOperand) and source.size == 4 and source.indexed:
            tables = [only(state.registers[n]) for n in (source.base, source.index_register) if n not in (None, RIP)]
            table = next(filter(None, tables), None)
            if table is None or not self.image.is_constant(table):
                return False
            self.addresses.follow(address(table))
            value = TableEntry(table + source.displacement)
        elif name == "movsxd" and isinstance(source, Register) and type(state.registers[source.number]) is TableEntry:
            value = state.registers[source.number]
        elif name in ("mov", "movabs") and isinstance(source, int) and target.size >= 4:
            value = source
            if name == "movabs":
                self._note_offset_from_got(source, at)
        elif target.number == RSP and target.size < 4 and (name, source) in (("mov", 0), ("xor", target)):
            value = self._somewhere_below(state, at, state.rsp, (1 << 8 * target.size) - 1)  # gcc's `and rsp, -256`
        elif name == "xor" and source == target and target.size >= 4:
            value = 0
        elif target.size != 8 or len(op.operands) != 2:
            return False
        elif name == "mov":
            value = self.read(state, at, source)
            if isinstance(source, Register) and target.number != RSP and isinstance(value, Stack) and value.offset > 0:
                self.use(value, at)
        elif name == "lea" and isinstance(source, MemoryOperand):
            value = self._address_of(state, at, source, target)
        elif name in ("add", "sub"):
            amount = self.read(state, at, source)
            if name == "add" and target.number != RSP:
                self._note_index(state, old, amount, at)
            if name == "sub" and isinstance(old, Stack) and isinstance(amount, AtMost):
                value = self._somewhere_below(state, at, old, amount.limit)
            else:
                value = self._add(old, amount, at, -1 if name == "sub" else 1, isinstance(source, int))
            if target.number != RSP and isinstance(value, Stack):
                self.use(value, at)
        elif name == "and" and isinstance(old, Stack) and isinstance(source, int):
            slack = ~source & (1 << 64) - 1
            small = AtMost(source) if 0 <= source < _MAX_ALIGNMENT else None
            value = self._somewhere_below(state, at, old, slack) if slack < _MAX_ALIGNMENT else small
        elif name.startswith("cmov"):
            other = self.read(state, at, source)
            if not (isinstance(old, Address) and isinstance(other, Address)):
                return False
            value = Address(old.choices | other.choices)
        elif name == "xchg" and isinstance(source, Register):
            value = state.registers[source.number]
            self._set(state, at, source.number, old)
        else:
            return False
        if isinstance(value, _POINTERS):
            self.addresses.make(value)
        self._set(state, at, target.number, value)
        return True

    def _note_offset_from_got(self, offset: int, at: Instruction) -> None:
        """The large code model adds such an offset to the GOT's address, which the walk may have lost track of."""
        place = self.image.tags.get(DT.PLTGOT, 0) + signed(offset)
        if DT.PLTGOT in self.image.tags and self.image.load_at(place):
            self.addresses.make(address(place))
            if place in self.targets.starts:
                self.addresses.computed.setdefault(place, Problem(_LARGE_MODEL, at.address))

    def _note_index(self, state: PathState, left: Value, right: Value, at: Instruction, offset: int = 0) -> None:
        """A compiler may add an index to rsp or the frame pointer first, and an argument's offset later."""
        for base, index in ((left, right), (right, left)):
            if type(base) is not Stack or base.base != ENTRY_BASE or isinstance(index, int):
                continue
            may_go_up = index is not Sign.NEGATED or base.offset + offset > 0
            if may_go_up and (base == state.rsp or state.is_frame_address(base)):
                self.arguments.index(at.address)

    @staticmethod
    def _somewhere_below(state: PathState, at: Instruction, start: Stack, slack: int) -> Stack:
        state.slots = {slot: saved for slot, saved in state.slots.items() if slot[0] != at.address}
        return Stack(at.address, 0, start.depth.plus(slack))

    def _add(self, left: Value, right: Value, at: Instruction, sign: int = 1, is_immediate: bool = False) -> Value:
        if sign > 0 and (isinstance(left, int) or isinstance(right, TableEntry)):
            left, right = right, left
        distance = sign * signed(right) if isinstance(right, int) else None
        if distance is not None:
            if isinstance(left, Stack):
                return left.moved(distance)
            if isinstance(left, AtMost) and distance >= 0:
                return AtMost(left.limit + distance)
            # The large code model adds an offset in a register to the address of the code or the GOT.
            if (start := only(left)) is not None and self._is_computed(place := start + distance, is_immediate):
                reason = "its address is computed" if is_immediate else _LARGE_MODEL
                self.addresses.computed.setdefault(place, Problem(reason, at.address))
                self.addresses.follow(address(start))
                if start not in self.targets.own_addresses:
                    self.addresses.pin(left, at.address)
                return address(place)
        if (sign if distance is None else distance) < 0 and not isinstance(right, Address):  # or it is a length
            self.addresses.stepped_back |= pointers_in(left)
        if isinstance(left, TableEntry) and left.base is None and (base := only(right)) is not None:
            self.addresses.follow(address(base))
            self.addresses.pin(right, at.address)
            return TableEntry(left.table, base)
        if sign < 0 and (end := only(left)) is not None and (start := only(right)) and self.image.is_code(start):
            # This is the size of a range of code, which the function may copy, patch or check.
            inside = frozenset(each for each in self.targets.starts if start <= each < end)
            self.addresses.pin(Address(inside), at.address)
        for value in (left, right):
            self.use(value, at)
            if sign > 0 and left != right:  # doubling is a shift, as for a tag, and leads to nothing nearby
                self.addresses.pin(value, at.address)
        on_stack = is_on_stack(left) or is_on_stack(right)
        return Vague.ON_STACK if on_stack else Vague.RELOADED if left is Vague.RELOADED else None

    def _is_computed(self, place: int, is_immediate: bool) -> bool:
        """Adding an immediate mostly steps through a table, which is not followed."""
        return place in self.targets.starts if is_immediate else self.image.load_at(place) is not None

    def _address_of(self, state: PathState, at: Instruction, memory: MemoryOperand, target: Register) -> Value:
        if memory.base == RIP:
            end = at.address + at.size
            if at.address not in self.targets.own_addresses:
                self.addresses.loads[end] = end + memory.displacement
            return address(end + memory.displacement)
        value = None if memory.base is None else state.registers[memory.base]
        if memory.index_register is not None:
            if target.number != RSP:
                self._note_index(state, value, state.registers[memory.index_register], at, memory.displacement)
            value = self._add(value, state.registers[memory.index_register] if memory.scale == 1 else None, at)
            self.use(state.registers[memory.index_register], at)
        if memory.displacement:
            value = self._add(value, memory.displacement, at, is_immediate=True)
        if target.number != RSP and isinstance(value, Stack):
            # Before it realigns its frame, gcc keeps the address of the arguments in a register.
            after = self.targets.decoder.at(at.address + at.size)
            if not (after and after.text.startswith(("rsp, 0xff", "spl,", "sp,"))):
                self.use(value, at)
        return value

    def _locate(self, state: PathState, at: Instruction, memory: MemoryOperand) -> tuple[Value, int]:
        if memory.base == RIP:
            return address(at.address + at.size + memory.displacement), 0
        base = None if memory.base is None else state.registers[memory.base]
        self.addresses.pin(base, at.address)
        if type(base) is Incoming and base in _UNDEFINED:
            self.looks_like_data = True
        if memory.base is not None:
            self._note_input(memory.base, base, at)
        if not memory.indexed:
            if isinstance(base, _POINTERS):
                self.addresses.follow(base)
            elif type(base) is Incoming:
                self.arguments.read_through(base.register, memory.displacement, memory.size)
            return base, memory.displacement
        parts = (base, None if memory.index_register is None else state.registers[memory.index_register])
        for part in parts:
            if not isinstance(part, Stack):
                self.use(part, at)
                continue
            self.stack.reach(part.depth)  # assembly may keep its buffer below rsp
            if part.base == ENTRY_BASE:
                self.arguments.index(at.address)
        return Vague.ON_STACK if any(map(is_on_stack, parts)) else None, 0

    def _access(self, state: PathState, at: Instruction, op: Operation, memory: MemoryOperand) -> bool:
        """Applies a memory operand. Returns True if it stores a value that stays tracked, so that nothing leaks."""
        if op.stores and self.targets.has_unsafe_stack and "fs:" in at.text:
            raise LostError("buffers on the second stack of -fsanitize=safe-stack")
        base, offset = self._locate(state, at, memory)
        source = op.operands[-1]
        value = state.registers[source.number] if op.name == "mov" and isinstance(source, Register) else None
        value = value if memory.size == 8 else None
        loads = op.name not in ("cmp", "test") and not (op.stores and "mov" in op.name)
        if op.name == "lea":
            self.use(base.moved(offset) if isinstance(base, Stack) else base, at)
        elif isinstance(base, Stack):
            if op.name in ("or", "xor", "add", "shl") and source == 0:  # a probe or a fence
                self.stack.reach(base.moved(offset).depth)
                return False
            slot = self._touch(base.moved(offset), memory.size, at, writes=op.stores)
            if loads:
                self.arguments.load_unknown(state, base.moved(offset), memory.size, at.address)
            if op.stores:
                self.uses_red_zone |= state.has_no_frame and base.base == ENTRY_BASE and slot[1] < 0
                self.saves_xmm6_to_15 |= source in _XMM6_TO_15 and not state.register_effects.computed & IN_XMM6_TO_15
                return self._save(state, at, slot, memory.size, value)
        elif isinstance(base, _POINTERS):
            if op.stores:
                pointer = value if isinstance(value, _POINTERS) else None
                self.addresses.stores.add(Store(base, offset, memory.size, pointer))
                if pointer is not None:
                    self.addresses.follow(pointer)
                    return True
            if loads:
                self.addresses.leaked.update(Loaded(base, offset + step) for step in range(0, memory.size - 7, 8))
        else:
            self.use(base, at)
        return False

    def _save(self, state: PathState, at: Instruction, slot: tuple[int, int], size: int, value: Value) -> bool:
        """Stores a value in a stack slot, and tells whether the walk tracks it there."""
        is_kept = is_on_stack(value) or (isinstance(value, Incoming) and value.register in CALLEE_SAVED)
        if is_kept:
            self._note_saved(value)
            self.arguments.save(state, value, at.address)
        if is_on_stack(value):
            self.use(value, at)
        self._store(state, slot, size, value if is_kept else None)
        return is_kept

    def _touch(self, place: Stack, size: int, at: Instruction, writes: bool) -> tuple[int, int]:
        if place.depth.fixed > self.stack.depth.fixed or place.depth.floating > self.stack.depth.floating:
            self.stack.reach(place.depth)
        if place.base == ENTRY_BASE and place.offset + size > 0:
            if place.offset >= 8:
                self.arguments.touch(place.offset, size, writes)
            elif place.offset >= 0:
                self.rewrites_return |= writes
                self.needs_caller = self.needs_caller or Problem("it uses its own return address", at.address)
        return place.base, place.offset

    @staticmethod
    def _store(state: PathState, slot: tuple[int, int], size: int, value: Value) -> None:
        if value is not None:
            state.slots = {**state.slots, slot: value}
        elif state.slots:
            stale = [key for step in range(0, size, 8) if (key := (slot[0], slot[1] + step)) in state.slots]
            if stale and size < 64:  # 64 also stands for an unknown size
                state.slots = {key: saved for key, saved in state.slots.items() if key not in stale}

    def _set(self, state: PathState, at: Instruction, number: int, value: Value) -> None:
        if number == RSP:
            self.stack.write(state, at, value)
        else:
            state.registers[number] = value


def _is_coarse_mask(operand: Operand) -> bool:
    """Whether a mask picks an address's page or its place in one. A trampoline shares only the last three bits."""
    return isinstance(operand, int) and (0xF <= operand < 1 << 32 or (operand >= 1 << 32 and not operand & 8))


def _indirections(value: Pointer) -> int:
    return 1 + _indirections(value.pointer) if isinstance(value, Loaded) else 0
