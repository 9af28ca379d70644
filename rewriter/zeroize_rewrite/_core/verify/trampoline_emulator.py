"""A processor of a given level that runs the added code, with a trap in place of each byte of the library's own."""

import struct
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import cache
from typing import Any

import unicorn
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import Instruction
from zeroize_analysis.x86_64.decode import RSP, Decoder, Operation, operation
from zeroize_patches.specs import RUN_DESCRIPTORS, RUN_WIPES, Settings
from zeroize_patches.x86_64 import domains
from zeroize_patches.x86_64.abi import PAGE, RED_ZONE
from zeroize_patches.x86_64.memory import HINT_BITS, IS_FULL_AT, TABLES_END
from zeroize_patches.x86_64.wiping.hints import GRANULE

from zeroize_rewrite._core.emulate.cpu import BREAKPOINT, GENERAL, MODELLED, RIP, TRAP, Cpu
from zeroize_rewrite._core.emulate.endings import StoppedError
from zeroize_rewrite._core.emulate.memory import EXECUTE, READ, WRITE
from zeroize_rewrite._core.emulate.system import THREAD

from . import vector_model
from .breach import BreachError
from .contracts import import_slots
from .vector_model import Stores, VectorState

BASE = 0x7F00_0000_0000
CALLER = 0x5500_0000_0000  # the return address
FOREIGN = CALLER + 16  # a function outside the library
# Where each other member of a group seems to lie: a return address is in it if it is above one of these, by up to 64.
MEMBERS, MEMBER_SIZE = range(CALLER + 256, CALLER + PAGE, 256), 64
STACK_TOP = 0x7FFF_0000_0000
KEY = 3
KEY_BITS = 3 << 2 * KEY
_TO_LEADER = 1 << 32
_STACK_SIZE = 1 << 26
_STACK_BOTTOM = STACK_TOP - _STACK_SIZE
_ABOVE = 32 * PAGE  # for the most stack arguments that a policy can declare
_MAX_INSTRUCTIONS = 20_000_000
_TIMEOUT_TRAPS = 2_000_000


class Others(Enum):
    """The calls that are open beside the one that is run."""

    NONE = auto()
    OPEN = auto()
    OPEN_WITH_FULL_TRAIL = auto()


@cache
def _hints(others: Others) -> bytes:
    floors = range(_STACK_BOTTOM, STACK_TOP, GRANULE)
    return struct.pack(f"<{len(floors)}Q", *(0 if others is Others.NONE else floor for floor in floors))


def added_code(image: Image, start: int) -> dict[int, Instruction]:
    """Every instruction of the added code, found through its unwind records."""
    decoder, found = Decoder(image), {}
    for frame in (frame for frame in UnwindTables(image).all if frame.start >= start):
        address = frame.start
        while address < frame.end and (instruction := decoder.at(address)):
            found[address] = instruction
            address += instruction.size
    return found


def _modelled_places(code: Mapping[int, Instruction]) -> list[int]:
    """Of the instructions that Unicorn must not run by itself. Only those that may be such are parsed."""
    mnemonics = {found.mnemonic for found in code.values()}
    always = {each for each in mnemonics if each in MODELLED or vector_model.is_modelled(operation(each, ""))}
    return [
        address
        for address, found in code.items()
        if found.mnemonic in always
        or ("mm" in found.text and vector_model.is_modelled(operation(found.mnemonic, found.text)))
    ]


class TrampolineEmulator(Cpu):
    def __init__(self, image: Image, start: int, code: dict[int, Instruction], level: int) -> None:
        super().__init__(level)
        self.registers = VectorState.filled(0, level)
        # Told the whole address, when the processor comes to the library's own code or leaves the library.
        self.on_arrival: Callable[[int], None] = lambda address: None
        self.on_first_store: Callable[[], None] | None = None
        self.has_key, self._to_shared_hints, self.must_sweep = False, 0, 0
        self._start, self._code = start, code
        self._runs: dict[int, tuple[list[Operation | Stores | Instruction], int]] = {}
        self._stops: dict[int, int] = {}
        self._traps, self._is_done, self._sent_to = 0, False, 0
        self.memory.map(BASE + image.start, image.end - image.start, READ | WRITE | EXECUTE)
        for load in image.loads:
            content = image.read(load.address, load.file_size)
            self.memory.write(BASE + load.address, content if load.address >= start else TRAP * len(content))
        for slot in import_slots(image, RUN_WIPES, RUN_DESCRIPTORS):  # as without `run`
            self.memory.set_word(BASE + slot, 0)
        for address in _modelled_places(code):
            self.memory.write(BASE + address, TRAP)
        self.memory.map(STACK_TOP - _STACK_SIZE, _STACK_SIZE + _ABOVE)
        self.memory.map(CALLER, PAGE, READ | EXECUTE).reset(TRAP * PAGE)
        self.memory.map(THREAD, PAGE)
        self.memory.set_word(THREAD, THREAD)
        self.system.for_added_code, self.system.state.pkru = True, KEY_BITS
        self.unicorn.hook_add(unicorn.UC_HOOK_INTR, self._trap)

    def give_key(self, variables: dict[str, int]) -> None:
        """As the library's constructor does where the processor has protection keys."""
        for field, value in ((domains.KEY, KEY), (domains.KEY_BITS, KEY_BITS)):
            self.memory.write(BASE + variables["domain"] + field, struct.pack("<I", value))
        self.has_key = True

    def join_group(self, variables: dict[str, int], settings: Settings) -> None:
        """As the library's constructor does where all the members are loaded."""
        for number, start in enumerate(MEMBERS[: settings.group.peers if settings.group else 0]):
            self.memory.write(BASE + variables[f"peer_{number}"], struct.pack("<QQ", start + MEMBER_SIZE, MEMBER_SIZE))
        if settings.follows_leader:
            self._to_shared_hints = _TO_LEADER
            self.memory.set_word(BASE + variables["to_shared_hints"], _TO_LEADER)
            self.memory.map((BASE + variables["clock"] + _TO_LEADER) & -PAGE, TABLES_END + 2 * PAGE)

    def open_calls(self, variables: dict[str, int], others: Others) -> None:
        """Forgets what earlier runs left open. Each other call owns one granule of the stack."""
        hints, self.must_sweep = variables["hints"] + self._to_shared_hints, BASE + variables["must_sweep"]
        self.memory.set_word(self.must_sweep, 0)
        self.memory.set_word(BASE + hints + IS_FULL_AT, others is Others.OPEN_WITH_FULL_TRAIL)
        self.memory.write(BASE + hints + 8 * (_STACK_BOTTOM // GRANULE % (1 << HINT_BITS)), _hints(others))

    def stop_at(self, address: int, original: int) -> None:
        """Count coming to this added code as coming to the library's instruction that it copies. Before any run."""
        self._stops[BASE + address] = BASE + original
        self.memory.write(BASE + address, TRAP)

    def stop_before(self, address: int, original: int) -> None:
        """The same for code that may still be run by sending the processor there."""

        def arrive(*_: object) -> None:
            if self._sent_to != BASE + address:
                self.on_arrival(BASE + original)

        self.unicorn.hook_add(unicorn.UC_HOOK_CODE, arrive, begin=BASE + address, end=BASE + address)

    def go(self, address: int) -> None:
        self._sent_to = address
        self.unicorn.reg_write(RIP, address)

    def finish(self) -> None:
        self._is_done = True
        self.unicorn.emu_stop()

    def run(self, address: int) -> None:
        """Until `on_arrival` calls `finish`."""
        self._is_done, self._traps, self._sent_to = False, 0, BASE + address
        try:
            self.unicorn.emu_start(BASE + address, 0, count=_MAX_INSTRUCTIONS)
        except (unicorn.UcError, StoppedError) as error:
            raise BreachError(f"it stops at {self.unicorn.reg_read(RIP) - BASE:#x}: {error}") from None
        if not self._is_done:
            raise BreachError("it does not return")

    def _trap(self, cpu: Any, number: int, _: object) -> None:
        address = cpu.reg_read(RIP) - 1
        self._traps += 1
        if number != BREAKPOINT or self._traps > _TIMEOUT_TRAPS:
            raise BreachError(f"it faults or loops at {address + 1 - BASE:#x}")
        if address < BASE + self._start or address in self._stops:
            self.on_arrival(self._stops.get(address, address))
            return
        steps, end = self._runs.get(address) or self._runs.setdefault(address, self._read_run(address - BASE))
        for step in steps:
            if isinstance(step, Stores):
                self._store(step)
            elif isinstance(step, Instruction):
                self.perform(step)
            else:
                vector_model.perform(step, self.registers)
        cpu.reg_write(RIP, BASE + end)

    def _read_run(self, address: int) -> tuple[list[Operation | Stores | Instruction], int]:
        steps: list[Operation | Stores | Instruction] = []
        while found := self._code.get(address):
            op = operation(found.mnemonic, found.text)
            if op.name not in MODELLED and not vector_model.is_modelled(op):
                break
            if vector_model.level_needed(op) > self.level:
                raise BreachError(f"`{found.mnemonic} {found.text}` at {address:#x} does not exist on this processor")
            store, address = vector_model.as_store(op), address + found.size
            if store and steps and isinstance(steps[-1], Stores) and (both := vector_model.merged(steps[-1], store)):
                steps[-1] = both
            else:
                steps.append(store or (found if op.name in MODELLED else op))
        if not steps:
            raise BreachError(f"it runs into {address:#x}, where no instruction starts")
        return steps, address

    def _store(self, stores: Stores) -> None:
        base, rsp = self.unicorn.reg_read(GENERAL[stores.base]), self.unicorn.reg_read(GENERAL[RSP])
        if check := self.on_first_store:
            self.on_first_store = None
            check()
        lowest = base + stores.lowest
        if stores.aligned and lowest % stores.width:
            raise BreachError(f"a store of {stores.width} bytes is misaligned")
        if lowest < rsp - RED_ZONE:
            raise BreachError("it stores below the red zone")
        value = self.registers.vectors[stores.source][: stores.width]
        self.memory.write(lowest, value * (stores.size // stores.width))
