"""A stretch of added code that stands between two of the library's instructions, and how to run it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from zeroize_analysis.x86_64.decode import RBP, RDI, RIP, RSP, MemoryOperand, Operand, Register, operation
from zeroize_patches.specs import (
    Clearing,
    InsideCall,
    Jump,
    Mark,
    Moved,
    PointerJump,
    ThroughSlot,
    ToCallerStack,
    ToFunction,
    ToSetjmp,
)
from zeroize_patches.x86_64.wiping.trampolines import inner_mark

from zeroize_rewrite._core.manifest import Manifest

from .trampoline_emulator import BASE, FOREIGN, STACK_TOP, TrampolineEmulator

_CELL = STACK_TOP + 0x8000  # where a pointer in memory is put, clear of any frame
_IO_UNBUFFERED = 2


@dataclass(frozen=True)
class CallPath:
    """For a call or a jump. It is entered with a return address at rsp, and must arrive at `target`."""

    name: str
    start: int
    target: int
    mark: Mark | None = None
    jump: Jump | None = None
    site: int | None = None  # of a frameless function's jump, in the stock library
    hands_over: bool = False
    keeps_r11: bool = True
    pushed: int = 0  # by a retpoline's call
    prepare: Callable[[TrampolineEmulator], None] = lambda emulator: None
    # A retpoline with its target in rbp. Only a call can use it: a function's last jump finds its caller's rbp there.
    takes_rbp: bool = False
    # Set where the entry point's own frame serves as the inner frame, so that the registers come back cleared.
    clearing: Clearing | None = None
    serves_members: bool = False  # other members of its group may take it too
    clears: tuple[str, ...] = ()  # registers that must arrive as zero

    @property
    def shape(self) -> object:
        registers = self.keeps_r11, self.clearing, self.clears
        return self.mark and self.mark[1:], self.jump, self.hands_over, self.pushed, registers


def call_paths(manifest: Manifest) -> Iterator[CallPath]:
    clears = {manifest.code + offset: stub.clears for offset, stub in manifest.stubs}
    for path in _paths(manifest):
        registers = clears.get(path.start, path.clears) if "general" in manifest.settings.clear else ()
        is_exit = bool(path.jump and path.jump.exit.clearing)  # which tests its return address
        yield replace(path, clears=registers, serves_members=path.serves_members or is_exit)


def _paths(manifest: Manifest) -> Iterator[CallPath]:
    code, trampolines = manifest.code, {entry.real: manifest.code + at for at, entry in manifest.entries}
    own_slots = dict(manifest.own_slots.targets)
    for offset, stub in manifest.stubs:  # native tests run those that lead to the heap's stand-ins
        name, route = f"the stub at {code + offset:#x}", stub.route
        if stub.leaving:  # leaving.py runs these
            continue
        if isinstance(route, ToFunction):
            yield CallPath(name, code + offset, BASE + route.target, stub.mark, stub.jump)
        elif isinstance(route, ThroughSlot):
            is_ours = route.target in trampolines
            goes_to_plt = route.slot in own_slots and route.plt is not None and not stub.hands_over
            if is_ours and not goes_to_plt:
                filled = own_slots.get(route.slot, trampolines[route.target])
                fill, target = _filling(route.slot, BASE + filled), BASE + route.target
                yield CallPath(name, code + offset, target, stub.mark, stub.jump, keeps_r11=False, prepare=fill)
            far = FOREIGN if route.plt is None else BASE + route.plt
            keeps_r11 = not is_ours and not isinstance(route, ToCallerStack | ToSetjmp)
            rest = stub.mark, stub.jump, None, stub.hands_over, keeps_r11
            path = CallPath(name, code + offset, far, *rest, prepare=_filling(route.slot, FOREIGN))
            if deeper := stub.for_unbuffered:
                yield replace(path, prepare=_with_stream(path.prepare, is_unbuffered=False))
                path = replace(path, mark=deeper.mark, prepare=_with_stream(path.prepare, is_unbuffered=True))
            yield path
    for offset, door in manifest.doors:
        yield CallPath(f"the door of {door.target:#x}", code + offset, BASE + door.target, door.mark)
    for offset, entry in manifest.entries:
        if entry.inside_call is not InsideCall.WIPE:
            mark = inner_mark(entry) if entry.inside_call is InsideCall.MARK else None
            name, clearing = f"a call from inside to {entry.real:#x}", entry.clearing
            path = CallPath(name, code + offset, BASE + entry.real, mark, keeps_r11=False, serves_members=True)
            yield replace(path, clearing=clearing) if entry.serves_as_inner_frame else path
    starts = {place.address: code + place.start for place in manifest.moved}
    for moved in manifest.additions.steps:
        if isinstance(moved.action, PointerJump):
            yield from _pointer_jumps(moved, moved.action, starts[moved.address], manifest.settings.is_partial)


def _filling(slot: int, value: int) -> Callable[[TrampolineEmulator], None]:
    return lambda emulator: emulator.memory.set_word(BASE + slot, value)


def _with_stream(prepare: Callable[[TrampolineEmulator], None], is_unbuffered: bool) -> Callable[..., None]:
    def with_stream(emulator: TrampolineEmulator) -> None:
        prepare(emulator)
        emulator.memory.set_word(_CELL, _IO_UNBUFFERED if is_unbuffered else 0xFFFFFFFF - _IO_UNBUFFERED)
        emulator.set_general({RDI: _CELL})

    return with_stream


def _pointer_jumps(moved: Moved, action: PointerJump, start: int, is_partial: bool) -> Iterator[CallPath]:
    """To a function in the library, and to one outside it."""
    name, operand = f"the detour for {moved.address:#x}", operation(moved.mnemonic, moved.operands).operands[0]
    thunk = BASE + operand if isinstance(operand, int) else None
    if thunk:
        operand = operation("jmp", action.target).operands[0]
    start_of_function, parts = action.function[0], action.cold_parts
    elsewhere = max(end for _, end in (action.function, *parts)) if parts else start_of_function
    for target in (BASE + elsewhere, FOREIGN):

        def aim(emulator: TrampolineEmulator, target: int = target, operand: Operand = operand) -> None:
            emulator.set_general(giving(emulator, moved, operand, target))

        jump, pushed = action.jump, 8 if thunk and moved.mnemonic == "call" else 0
        yield CallPath(
            name,
            start,
            thunk or target,
            None,
            jump,
            moved.address,
            target == FOREIGN or is_partial,
            target != FOREIGN or not (action.caller_stack_call or action.before),
            pushed,
            aim,
            takes_rbp=thunk is not None and operand == Register(RBP, 8),
            clears=action.before.clears if action.before and target == FOREIGN else (),
        )


def giving(emulator: TrampolineEmulator, moved: Moved, operand: Operand, value: int) -> Mapping[int, int]:
    """The registers with which an operand gives this value. One in memory is written there."""
    if isinstance(operand, Register):
        return {operand.number: value}
    if not isinstance(operand, MemoryOperand):
        return {}
    if operand.base is None:  # a table at a fixed address
        emulator.memory.set_word(_CELL, value)
        distance = (_CELL - operand.displacement) // operand.scale
        return {} if operand.index_register is None else {operand.index_register: distance}
    if operand.base == RIP:
        emulator.memory.set_word(BASE + (moved.refers_to or 0), value)
        return {}
    index = {} if operand.index_register is None else {operand.index_register: 0}
    if moved.mnemonic == "lea":
        return index | {operand.base: value - operand.displacement}
    if operand.base == RSP:
        emulator.memory.set_word(emulator.general()[RSP] + operand.displacement, value)
        return index
    emulator.memory.set_word(_CELL, value)
    return index | {operand.base: _CELL - operand.displacement}
