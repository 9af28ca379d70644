"""Runs the wipe at the start of each release function, against a made-up allocator."""

import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import unicorn
from unicorn import x86_const as x86
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import align_up
from zeroize_analysis.x86_64.decode import NAMES, RAX, RSP
from zeroize_patches.release_specs import Release, ReleaseWipe, Resize, Shrink
from zeroize_patches.x86_64.abi import ARGUMENTS, PAGE

from zeroize_rewrite._contract import stack_residue
from zeroize_rewrite._core.emulate.cpu import GENERAL, RIP, new_unicorn
from zeroize_rewrite._core.manifest import Manifest

from .breach import BreachError
from .trampoline_emulator import BASE, CALLER, STACK_TOP
from .trial import BEFORE, PAINT, SCRATCH_NUMBERS, SECRET, SECRET_WORD

_HEAP, _NEW_BLOCK = 0x6000_0000_0000, 0x6100_0000_0000
_MARGIN = 64  # on both sides of a block
_BLOCK = _HEAP + _MARGIN
_STACK, _MOST_STEPS = 2 * PAGE, 1 << 26
_SIZE = 200  # beyond what a wipe keeps
_CLASS, _LARGE_CLASS = 256, 16 << 10
_FLAGS = 0x104  # of jemalloc: an alignment of 16, and no cache
_ALIGNMENT_FLAGS, _ALIGNMENT = 0x3F, 16
_ARGUMENTS = [NAMES.index(name) for name in ARGUMENTS]
_VECTORS = range(x86.UC_X86_REG_XMM0, x86.UC_X86_REG_XMM0 + 16)
_NOP = b"\x90"

_Model = Callable[[list[int]], int]  # from a function's arguments to its result


def release_runs(hardened: Image, manifest: Manifest) -> Iterator[tuple[str, Callable[[], None]]]:
    for wipe in manifest.release_wipes.all:
        for skew in (0, 8):  # gcc need not align the stack for a function that it can see
            yield f"the wipe in the release function at {wipe.site:#x}", partial(_check, hardened, manifest, wipe, skew)


def without_release_wipes(stock: Image, hardened: Image, manifest: Manifest) -> Image:
    """For a run beside the stock file, in which a released block would otherwise count as a difference."""
    sites = {wipe.site for wipe in manifest.release_wipes.all}
    if not sites and not manifest.release_wipes.switches:
        return hardened
    data = bytearray(hardened.data)
    for switch in manifest.release_wipes.switches:
        data[hardened.offset(switch.address)] = stock.read(switch.address, 1)[0]
    for place in (place for place in manifest.moved if place.address in sites):
        start, size = hardened.offset(manifest.code + place.start), place.copy - place.start
        data[start : start + size] = _NOP * size
    return Image(bytes(data))


def _check(hardened: Image, manifest: Manifest, wipe: ReleaseWipe, skew: int) -> None:
    trial = _Trial(hardened, manifest, wipe, skew)
    match wipe:
        case Release():
            _check_release(trial, wipe)
        case Resize():
            _check_resize(trial, wipe)
        case Shrink():
            _check_shrink(trial, wipe)


def _check_release(trial: "_Trial", wipe: Release) -> None:
    size = wipe.size or min(wipe.keep + _SIZE, (1 << wipe.size_bits) - 1)
    padded = (SECRET_WORD << wipe.size_bits | size) % (1 << 64)  # the rest of the register is undefined
    arguments = {wipe.argument: _BLOCK} | ({wipe.size_argument: padded} if wipe.size_argument else {})
    passed = [arguments.get(position, BEFORE[_ARGUMENTS[position - 1]]) for position in wipe.size_function_arguments]
    models = {wipe.size_function: _expecting(passed, padded)}
    trial.runs_on(arguments, size, range(wipe.keep, size), models, wipe.saves_vectors)
    trial.runs_on({wipe.argument: 0}, size, range(0), {})


def _check_shrink(trial: "_Trial", wipe: Shrink) -> None:
    usable, measure = 2 * _LARGE_CLASS, _expecting([_BLOCK], 2 * _LARGE_CLASS)
    models = {wipe.measure: measure, wipe.size_class: _expecting([_LARGE_CLASS - 1], _LARGE_CLASS)}
    trial.runs_on({1: _BLOCK, 2: _LARGE_CLASS - 3, 3: 2, 4: 0}, usable, range(_LARGE_CLASS, usable), models)
    trial.runs_on({1: _BLOCK, 2: _LARGE_CLASS, 3: (1 << 64) - 1, 4: 0}, usable, range(0), {wipe.measure: measure})


def _check_resize(trial: "_Trial", wipe: Resize) -> None:
    flags = {"realloc": 0, "rallocx": _FLAGS, "arena_ralloc": _FLAGS & _ALIGNMENT_FLAGS}[wipe.signature]

    def arguments(size: int) -> dict[int, int]:
        if wipe.signature == "arena_ralloc":
            return {2: 0, 3: _BLOCK, 4: _CLASS, 5: size, 6: _ALIGNMENT}
        return {1: _BLOCK, 2: size, 3: _FLAGS}

    measuring = {wipe.measure: _expecting([_BLOCK], _CLASS)}
    trial.runs_on(arguments(_CLASS - 1), _CLASS, range(_CLASS - 1, _CLASS), measuring)
    for size in (2 * _CLASS, _CLASS // 4):
        released = [_BLOCK, *([_CLASS] if wipe.release_takes_size else []), flags & ~_ALIGNMENT_FLAGS]
        models = measuring | {
            wipe.size_class: _expecting([size, flags], size),
            wipe.in_place: _expecting([_BLOCK, size, 0, flags], _CLASS),
            wipe.allocate: _expecting([size, flags], _NEW_BLOCK),
        }
        trial.moves(arguments(size), min(size, _CLASS), models | {wipe.release: _expecting(released, 0)})
        trial.runs_on(arguments(size), _CLASS, range(0), models | {wipe.allocate: _expecting([size], 0)})


def _expecting(expected: list[int], result: int) -> _Model:
    def model(arguments: list[int]) -> int:
        if arguments[: len(expected)] != expected:
            raise BreachError("it passes the allocator a wrong argument")
        return result

    return model


class _Trial:
    """A model runs in place of each function of the file."""

    def __init__(self, hardened: Image, manifest: Manifest, wipe: ReleaseWipe, skew: int) -> None:
        self._has_result = isinstance(wipe, Resize)  # so no caller keeps anything in rax
        place = next((place for place in manifest.moved if place.address == wipe.site), None)
        if place is None:
            raise BreachError("no detour leads to it")
        code = BASE + manifest.code
        self._start, self._real, self._rsp = code + place.start, code + place.copy, STACK_TOP - 24 - skew
        self._bodies = {BASE + body: BASE + real for body, real in manifest.bodies.items()}
        self._models: dict[int, _Model] = {}
        self._called: set[int] = set()
        self._heap_size, self._changes_vectors = 0, False
        self._cpu = cpu = new_unicorn()
        cpu.mem_map(BASE + hardened.start, align_up(hardened.end, PAGE) - hardened.start)
        cpu.mem_write(code, hardened.read(manifest.code, manifest.added.code_size))
        for start, size in ((STACK_TOP - _STACK, _STACK), (CALLER, PAGE), (_NEW_BLOCK, PAGE)):
            cpu.mem_map(start, size)
        cpu.hook_add(unicorn.UC_HOOK_CODE, self._call, None, BASE + hardened.start, code - 1)
        for body in self._bodies:
            cpu.hook_add(unicorn.UC_HOOK_CODE, self._call, None, body, body)
        for end in (self._real, CALLER):
            cpu.hook_add(unicorn.UC_HOOK_CODE, lambda *_: cpu.emu_stop(), None, end, end)

    def runs_on(
        self,
        arguments: Mapping[int, int],
        size: int,
        zeroed: range,
        models: Mapping[Any, _Model],
        changes_vectors: bool = False,
    ) -> None:
        """The function itself starts, with the caller's registers and with just those bytes of the block zeroed."""
        before = self._run(arguments, size, models, changes_vectors)
        if self._cpu.reg_read(RIP) != self._real:
            raise BreachError("it does not go on to the function")
        self._expect(before | ({RAX: 0} if self._has_result else {}), size, zeroed)

    def moves(self, arguments: Mapping[int, int], copied: int, models: Mapping[Any, _Model]) -> None:
        before = self._run(arguments, _CLASS, models, False)
        if self._cpu.reg_read(RIP) != CALLER or self._called != self._models.keys():
            raise BreachError("it does not move the block")
        if self._cpu.mem_read(_NEW_BLOCK, PAGE) != (bytes([SECRET]) * copied).ljust(PAGE, bytes([PAINT])):
            raise BreachError("the moved block has other content")
        self._expect(before | {RAX: _NEW_BLOCK, RSP: self._rsp + 8}, _CLASS, range(0))

    def _run(
        self, arguments: Mapping[int, int], size: int, models: Mapping[Any, _Model], changes_vectors: bool
    ) -> dict[int, int]:
        cpu, self._changes_vectors = self._cpu, changes_vectors
        self._models, self._called = {BASE + at: model for at, model in models.items() if at is not None}, set()
        if not self._heap_size:
            self._heap_size = align_up(size + 2 * _MARGIN, PAGE)
            cpu.mem_map(_HEAP, self._heap_size)
        cpu.mem_write(_HEAP, bytes([SECRET]) * self._heap_size)
        cpu.mem_write(_NEW_BLOCK, bytes([PAINT]) * PAGE)
        cpu.mem_write(STACK_TOP - _STACK, bytes([PAINT]) * _STACK)
        cpu.mem_write(self._rsp, struct.pack("<QQ", CALLER, 0))
        before = BEFORE | {_ARGUMENTS[position - 1]: value for position, value in arguments.items()} | {RSP: self._rsp}
        cpu.reg_write_batch([(GENERAL[number], value) for number, value in before.items()])
        for register in _VECTORS:
            cpu.reg_write(register, register)
        try:
            cpu.emu_start(self._start, 0, count=_MOST_STEPS)
        except unicorn.UcError as error:
            raise BreachError(f"it stops at {cpu.reg_read(RIP) - BASE:#x}: {error}") from None
        return before

    def _call(self, cpu: Any, address: int, size: int, _: object) -> None:
        """It does all that the psABI allows a function, and pushes what the callee-saved registers hold."""
        function, rsp = self._bodies.get(address, address), cpu.reg_read(GENERAL[RSP])
        if function not in self._models or (rsp + 8) % 16:
            raise BreachError(f"it makes a call to {function - BASE:#x} that it should not, or with a misaligned stack")
        self._called.add(function)
        result = self._models[function]([cpu.reg_read(GENERAL[number]) for number in _ARGUMENTS])
        (back,) = struct.unpack("<Q", cpu.mem_read(rsp, 8))
        cpu.mem_write(rsp - _MARGIN, bytes([SECRET]) * _MARGIN)
        left = dict.fromkeys(SCRATCH_NUMBERS, SECRET_WORD) | {RAX: result, RSP: rsp + 8}
        cpu.reg_write_batch([(GENERAL[number], value) for number, value in left.items()])
        for register in _VECTORS if self._changes_vectors else ():
            cpu.reg_write(register, SECRET_WORD)
        cpu.reg_write(RIP, back)

    def _expect(self, general: Mapping[int, int], size: int, zeroed: range) -> None:
        cpu = self._cpu
        for number, value in general.items():
            if cpu.reg_read(GENERAL[number]) != value:
                raise BreachError(f"{NAMES[number]} is not as it should be")
        if any(cpu.reg_read(register) != register for register in _VECTORS):
            raise BreachError("it changes a vector register")
        expected = bytearray([SECRET]) * self._heap_size
        expected[_MARGIN + zeroed.start : _MARGIN + zeroed.start + len(zeroed)] = bytes(len(zeroed))
        if cpu.mem_read(_HEAP, self._heap_size) != expected:
            raise BreachError(f"it does not zero just {len(zeroed)} bytes of a block of {size}")
        if stack_residue(bytes(cpu.mem_read(STACK_TOP - _STACK, self._rsp - STACK_TOP + _STACK)), PAINT)[0]:
            raise BreachError("the stack is left dirty")
