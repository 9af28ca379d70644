"""Runs the routines that work from a list in the manifest: the binding of own slots, and `is_in_frameless`."""

from collections.abc import Callable, Iterator
from mmap import PROT_READ, PROT_WRITE

from zeroize_analysis.elf.image import Image
from zeroize_analysis.x86_64.decode import RCX, RSP
from zeroize_patches.x86_64.system import MPROTECT

from zeroize_rewrite._core.emulate.cpu import FLAGS
from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.plan.loading import LOAD, hooked

from .breach import BreachError
from .proof.code import AddedCode, Mem, Place
from .trampoline_emulator import BASE, CALLER, FOREIGN, STACK_TOP, TrampolineEmulator
from .trial import BEFORE, expect

_RSP, _CARRY = STACK_TOP - 520, 1


def lookup_runs(
    hardened: Image, manifest: Manifest, emulator: Callable[[], TrampolineEmulator]
) -> Iterator[tuple[str, Callable[[], None]]]:
    code = AddedCode(hardened, manifest.code, manifest)
    yield "the test for a frameless caller", lambda: _frameless_test(emulator(), code, manifest)
    if manifest.own_slots.targets:
        yield "the binding of own slots", lambda: _bind_own_slots(emulator(), code, manifest)


def _call(emulator: TrampolineEmulator, start: int, rcx: int = 0) -> None:
    def arrive(at: int) -> None:
        expect(at, CALLER)
        emulator.finish()

    emulator.memory.set_word(_RSP, CALLER)
    emulator.set_general(BEFORE | {RSP: _RSP, RCX: rcx})
    emulator.on_arrival, emulator.on_first_store = arrive, None
    emulator.run(start)


def _frameless_test(emulator: TrampolineEmulator, code: AddedCode, manifest: Manifest) -> None:
    """The routine only compares with constants, so both sides of each that it or the manifest names show all."""
    start = code.bookkeeping["is_in_frameless"]
    ranges = [*manifest.frameless_calls, (code.bookkeeping["detours"], code.bookkeeping["detours_end"])]
    if not all(ranges[-1][0] <= manifest.code + place.copy < ranges[-1][1] for place in manifest.moved):
        raise BreachError("it overlooks a call in a detour")
    operands = (operand for address in code.reached_from(start) for operand in code.at(address).operands)
    borders = {
        each.displacement.address for each in operands if isinstance(each, Mem) and isinstance(each.displacement, Place)
    }
    for place in sorted({border + side for border in borders.union(*ranges) for side in (0, 1)}):
        _call(emulator, start, BASE + place)
        if bool(emulator.unicorn.reg_read(FLAGS) & _CARRY) != any(low < place <= high for low, high in ranges):
            raise BreachError(f"it is wrong about {place:#x}")


def _bind_own_slots(emulator: TrampolineEmulator, code: AddedCode, manifest: Manifest) -> None:
    """It is the first thing that the constructor calls. Each slot is tried both as it was bound and as interposed."""
    address = hooked(code.image, LOAD)
    while address in code and (found := code.at(address)).name != "call" and found.falls_through:
        address += found.size
    if address not in code or found.name != "call" or found.target is None:
        raise BreachError("the constructor does not start it")
    targets, (pages, size) = manifest.own_slots
    trampolines = {entry.real: BASE + manifest.code + offset for offset, entry in manifest.entries}
    protections = [(MPROTECT, BASE + pages, size, access) for access in (PROT_READ | PROT_WRITE, PROT_READ) if size]
    for parity in (0, 1):
        slots = [(BASE + slot, target, number % 2 == parity) for number, (slot, target) in enumerate(targets)]
        for slot, target, is_interposed in slots:
            emulator.memory.set_word(slot, FOREIGN if is_interposed else trampolines[target])
        emulator.system.log = []
        _call(emulator, found.target)
        if [call[:4] for call in emulator.system.log] != protections:
            raise BreachError("it does not open and close the pages of its slots")
        for slot, target, is_interposed in slots:
            if emulator.memory.word(slot) != (FOREIGN if is_interposed else BASE + target):
                raise BreachError(f"the slot at {slot - BASE:#x} does not lead where it should")
