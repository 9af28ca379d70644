"""Runs the stubs, doors and detours: inside a call with a tracked frame, and where there is none."""

from collections.abc import Callable, Sequence

from zeroize_analysis.elf.structures import align_up
from zeroize_analysis.facts import MARK_STACK
from zeroize_analysis.x86_64.decode import NAMES, R10, R11, RBP, RSP, Register, operation
from zeroize_patches.specs import DetourStep, Exit, Moved, RspWrite, Settings
from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT, RED_ZONE

from .breach import BreachError
from .call_paths import CallPath, giving
from .trampoline_emulator import BASE, CALLER, STACK_TOP, TrampolineEmulator
from .trial import (
    BEFORE,
    CALLERS_FRAME,
    PAINT,
    SCRATCH_NUMBERS,
    SECRET,
    SECRET_WORD,
    WATCHED_BELOW,
    Trial,
    check_wiped,
    expect,
)
from .vector_model import VectorState

GROWTH = 0x1400  # by which a computed write moves rsp here
_TOP = STACK_TOP - 520


def under_frame(trial: Trial, path: CallPath, inside: int) -> None:
    """The library makes the call from near the bottom of its reserve. `inside` is an address in it to return to."""
    emulator, before = trial.emulator, list[int]()

    def call() -> None:
        rsp = trial.deepest + RED_ZONE + MARK_STACK - 8
        emulator.memory.set_word(rsp, BASE + inside)
        before.extend(start_path(emulator, path, rsp, arrive))

    def arrive(at: int) -> None:
        expect(at, path.target)
        check_same(path, before, emulator.general(), before[RSP])
        trial.dirty(before[RSP] + 8 - _reserve(path), before[RSP])
        trial.leave_body()

    trial.inside, trial.is_exact = call, False


def without_frame(emulator: TrampolineEmulator, settings: Settings, path: CallPath, inside: int) -> None:
    """No enclosing call will wipe. The path must make a frame if it can, and keep every register both ways."""
    mark = path.jump.onward if path.jump and path.jump.exit.sweeps else path.mark
    low = _paint(emulator, _reserve(path), inside)
    if path.jump and path.jump.exit.sweeps:
        emulator.memory.fill(_TOP + 8 - path.jump.exit.reserve, SECRET, path.jump.exit.reserve - 8)
        emulator.memory.set_word(emulator.must_sweep, path.jump.exit.is_marked)  # as that mark has left it
    makes_frame = mark is not None and mark.copied is not None and not path.hands_over
    before, left = list[int](), list[int]()

    def arrive(at: int) -> None:
        expect(at, path.target)
        general = emulator.general()
        rsp = general[RSP] + path.pushed
        check_same(path, before, general, rsp if makes_frame else _TOP, RBP if makes_frame else RSP)
        if mark is None or mark.copied is None or not makes_frame:
            return emulator.finish()
        if (rsp - _TOP) % (ARGUMENT_ALIGNMENT if mark.copied else 16):
            raise BreachError("rsp is not aligned as the caller had it")
        if emulator.memory.read(rsp + 8, mark.copied) != emulator.memory.read(_TOP + 8, mark.copied):
            raise BreachError("a stack argument is lost")
        emulator.memory.fill(rsp + 8 - mark.reserve, SECRET, mark.reserve - 8)
        emulator.set_general({number: SECRET_WORD - number for number in SCRATCH_NUMBERS} | {RSP: rsp + 8})
        left.extend(emulator.general())
        left[RSP], left[RBP] = _TOP + 8, before[RBP]
        as_left(emulator, path)
        emulator.on_arrival = come_back
        return emulator.go(emulator.memory.word(rsp))

    def come_back(at: int) -> None:
        expect(at, BASE + inside)
        _unchanged(left, emulator.general(), *(SCRATCH_NUMBERS if path.clearing else ()))
        emulator.finish()

    before.extend(start_path(emulator, path, _TOP, arrive))
    emulator.run(path.start)
    if mark and mark.copied is None:
        _check_asks_for_sweep(emulator)
    if makes_frame or (path.jump and path.jump.exit.sweeps):
        check_wiped(emulator, settings, low, _TOP - RED_ZONE - MARK_STACK if not makes_frame else _TOP + 8 - MARK_STACK)


def as_left(emulator: TrampolineEmulator, path: CallPath) -> None:
    """Puts on the x87 stack what the function returns there."""
    if path.clearing:
        emulator.registers = VectorState.filled(SECRET, emulator.level, path.clearing.results.x87)


def as_last_jump(trial: Trial, path: CallPath) -> None:
    """The entry point's own function ends with it. Unless it hands over, its target returns in the function's place."""
    emulator, before = trial.emulator, list[int]()
    borrowed: dict[int, int] = {}
    onward = path.jump.onward if path.jump else None
    leaves_frame = path.hands_over or (onward is not None and onward.copied is None)

    def jump() -> None:
        trial.restore_body()
        emulator.memory.write(trial.body_rsp + 8, trial.frame[: trial.entry.copied])
        restored = [*emulator.general()]
        before.extend(start_path(emulator, path, trial.body_rsp, arrive))
        # A retpoline may take its target in a callee-saved register. The trial put it there, and gives it back.
        borrowed.update({number: value for number, value in enumerate(restored) if value != before[number]})
        trial.frame = trial.frame if trial.entry.copied else emulator.memory.read(trial.top, len(trial.frame))

    def arrive(at: int) -> None:
        expect(at, path.target)
        general = emulator.general()
        rsp = general[RSP] + path.pushed
        check_same(path, before, general, trial.top - 8 if leaves_frame else rsp, RBP)
        if leaves_frame:
            if general[RBP] != (before[RBP] if onward else BEFORE[RBP]) or emulator.memory.word(rsp) != CALLER:
                raise BreachError("the caller's frame is not as it was")
            return emulator.finish()
        copied = onward.copied or 0 if onward else 0
        if emulator.memory.read(rsp + 8, copied) != emulator.memory.read(trial.top, copied):
            raise BreachError("a stack argument is lost")
        emulator.set_general(borrowed | {RSP: rsp})
        trial.continue_body(onward.reserve if onward else 8)
        return trial.leave_body()

    trial.inside, trial.is_exact = jump, False


def sweeping(emulator: TrampolineEmulator, settings: Settings, moved: DetourStep, start: int, inside: int) -> None:
    """A frameless function returns into the library, or a call returns that had no frame."""
    exit = moved.action if isinstance(moved.action, Exit) else None
    sweep = moved.after_call or exit
    assert sweep is not None
    low = _paint(emulator, sweep.reserve, inside)
    must_wipe = moved.after_call is not None or (exit is not None and exit.sweeps)
    emulator.memory.fill(_TOP + 8 - sweep.reserve, SECRET, sweep.reserve - 8)
    emulator.memory.set_word(_TOP - 8, BASE + moved.address)
    emulator.memory.set_word(emulator.must_sweep, bool(moved.after_call or (exit and exit.is_marked)))
    emulator.set_general(BEFORE | {RSP: _TOP})
    expected = [*emulator.general()]

    def arrive(at: int) -> None:
        if exit:
            expected[RSP] += 8
        expect(at, BASE + (inside if exit else moved.address))
        _unchanged(expected, emulator.general())
        emulator.finish()

    emulator.on_arrival = arrive
    emulator.run(start)
    if must_wipe:
        check_wiped(emulator, settings, low, _TOP - MARK_STACK)


def moving_rsp_under_frame(trial: Trial, moved: DetourStep, start: int) -> None:
    emulator, before = trial.emulator, list[int]()
    assert isinstance(moved.action, RspWrite)
    reserve, keeps_flags, is_release = moved.action

    def jump() -> None:
        rsp = trial.deepest + RED_ZONE + MARK_STACK
        rsp = max(rsp, align_up(trial.deepest + reserve, 16)) if raises_by_a_constant(moved) else rsp
        if is_release and keeps_flags:  # it cannot be skipped, and may wipe what its function reserves
            trial.deepest = min(trial.deepest, rsp - reserve)
        before.extend(_aim_rsp_write(emulator, moved, rsp, 0 if is_release else -GROWTH))
        emulator.on_arrival = arrive
        emulator.go(BASE + start)

    def arrive(at: int) -> None:
        after = emulator.general()
        expect(at, BASE + moved.end)
        _unchanged(before, after, RSP, *_also_written(moved))
        if after[RSP] < before[RSP] and not is_release:
            trial.dirty(after[RSP] - reserve + 8, before[RSP])
        trial.leave_body()

    trial.inside, trial.is_exact = jump, False


def raises_by_a_constant(moved: Moved) -> bool:
    op = operation(moved.mnemonic, moved.operands)
    if op.name == "lea" and op.memory and op.memory.base == RSP and not op.memory.indexed:
        return op.memory.displacement > 0
    step = op.operands[-1] if op.name in ("add", "sub") else None
    return isinstance(step, int) and (step > 0) == (op.name == "add")


def lowering_rsp(emulator: TrampolineEmulator, settings: Settings, moved: DetourStep, start: int, inside: int) -> None:
    """With no enclosing call, a write that lowers rsp must leave word for the release that follows."""
    _paint(emulator, GROWTH, inside)
    _aim_rsp_write(emulator, moved, _TOP, -GROWTH)
    emulator.on_arrival = lambda at: emulator.finish()
    emulator.run(start)
    if emulator.general()[RSP] < _TOP:
        _check_asks_for_sweep(emulator)


def _check_asks_for_sweep(emulator: TrampolineEmulator) -> None:
    if not emulator.memory.word(emulator.must_sweep):
        raise BreachError("it believes no hint, and does not ask for a sweep")


def raising_rsp(emulator: TrampolineEmulator, settings: Settings, moved: DetourStep, start: int, inside: int) -> None:
    """With no enclosing call, what a write to rsp gives back must be wiped there and then."""
    assert isinstance(moved.action, RspWrite)
    op, reserve = operation(moved.mnemonic, moved.operands), moved.action.reserve
    if op.name in ("sub", "and") or (op.memory and op.name == "lea" and op.memory.base == RSP):
        return
    step = op.operands[-1] if op.name == "add" else None
    distance = step if isinstance(step, int) else GROWTH
    if not 0 < distance < 1 << 24:
        return
    rsp, low = _TOP - distance, _paint(emulator, distance + reserve, inside)
    emulator.memory.fill(rsp - reserve, SECRET, distance + reserve)
    expected = [*_aim_rsp_write(emulator, moved, rsp, distance)]
    expected[RSP] = _TOP
    if op.name == "leave":
        expected[RSP], expected[RBP] = _TOP + 8, BASE + inside
    if op.name == "xchg":
        expected[_also_written(moved)[0]] = rsp
    red_zone = emulator.memory.read(_TOP - RED_ZONE, RED_ZONE)
    emulator.memory.set_word(emulator.must_sweep, moved.action.is_release)  # as the lowering before it has left that

    def arrive(at: int) -> None:
        expect(at, BASE + moved.end)
        _unchanged(expected, emulator.general())
        emulator.finish()

    emulator.on_arrival = arrive
    emulator.run(start)
    if emulator.memory.read(_TOP - RED_ZONE, RED_ZONE) != red_zone:
        raise BreachError("it changes the red zone")
    check_wiped(emulator, settings, low, _TOP - RED_ZONE - MARK_STACK - 8)


def _aim_rsp_write(emulator: TrampolineEmulator, moved: Moved, rsp: int, distance: int) -> Sequence[int]:
    """Sets the registers so that the instruction moves rsp that far, where they have a say."""
    op = operation(moved.mnemonic, moved.operands)
    value = {"sub": -distance, "add": distance, "and": -64}.get(op.name, rsp + distance) % (1 << 64)
    emulator.set_general(BEFORE | {RSP: rsp})
    operand = Register(RBP, 8) if op.name == "leave" else op.operands[-1]
    if op.name == "xchg":
        operand = Register(_also_written(moved)[0], 8)
    emulator.set_general({**giving(emulator, moved, operand, value), RSP: rsp})
    return emulator.general()


def _also_written(moved: Moved) -> list[int]:
    op = operation(moved.mnemonic, moved.operands)
    return [RBP] if op.name == "leave" else [number for number in op.writes if number != RSP]


def _reserve(path: CallPath) -> int:
    if path.jump and path.jump.exit.sweeps:
        return max(path.jump.exit.reserve, path.jump.onward.reserve)
    return path.mark.reserve if path.mark else 0


def _paint(emulator: TrampolineEmulator, depth: int, inside: int) -> int:
    """Gives the lowest address painted."""
    span = depth + 2 * WATCHED_BELOW
    emulator.memory.write(_TOP - span, bytes([PAINT]) * span + (BASE + inside).to_bytes(8, "little") + CALLERS_FRAME)
    emulator.set_general(BEFORE)
    return _TOP - span


def start_path(emulator: TrampolineEmulator, path: CallPath, rsp: int, arrive: Callable[[int], None]) -> Sequence[int]:
    emulator.set_general({RSP: rsp})
    emulator.registers.x87_used = 0  # as at any call
    path.prepare(emulator)
    emulator.on_arrival = arrive
    emulator.go(BASE + path.start)
    return emulator.general()


def check_same(path: CallPath, before: Sequence[int], after: Sequence[int], rsp: int, free: int = RSP) -> None:
    if after[RSP] + path.pushed != rsp:
        raise BreachError("it changes rsp")
    marks = [path.mark, path.jump and path.jump.onward]
    scratch = (
        (R10, R11) if any(mark and mark.may_clobber_r10_r11 for mark in marks) else () if path.keeps_r11 else (R11,)
    )
    expected = [0 if NAMES[number] in path.clears else value for number, value in enumerate(before)]
    _unchanged(expected, after, RSP, free, *scratch)


def _unchanged(before: Sequence[int], after: Sequence[int], *free: int) -> None:
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        if old != new and number not in free:
            raise BreachError(f"it changes {NAMES[number]}")
