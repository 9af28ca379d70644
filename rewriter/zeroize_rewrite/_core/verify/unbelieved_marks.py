"""Runs a mark that must wipe for itself, since two calls are open and the trail is full or its caller frameless."""

from zeroize_analysis.facts import MARK_STACK
from zeroize_analysis.x86_64.decode import RBP, RSP
from zeroize_patches.specs import Mark
from zeroize_patches.x86_64.abi import RED_ZONE

from .breach import BreachError
from .call_paths import CallPath
from .inner_paths import as_left, check_same, start_path
from .trampoline_emulator import BASE
from .trial import Trial, expect


def as_call(trial: Trial, path: CallPath, mark: Mark, inside: int, returns: bool) -> None:
    """The target returns to a clean stack. If a longjmp leaves it instead, the entry point wipes after it."""
    emulator, before, used = trial.emulator, list[int](), list[int]()

    def call() -> None:
        rsp = trial.deepest + RED_ZONE + MARK_STACK - 8
        emulator.memory.set_word(rsp, BASE + inside)
        before.extend(start_path(emulator, path, rsp, arrive))

    def arrive(at: int) -> None:
        expect(at, path.target)
        general = emulator.general()
        rsp = general[RSP] + path.pushed
        if rsp >= before[RSP]:
            raise BreachError("it makes no frame of its own")
        check_same(path, before, general, rsp, RBP)
        used.extend([rsp + 8 - mark.reserve, rsp])
        trial.dirty(*used)
        if not returns:
            return trial.leave_body()
        emulator.set_general({RSP: rsp + 8})
        as_left(emulator, path)
        emulator.on_arrival, emulator.on_first_store = come_back, None
        return emulator.go(emulator.memory.word(rsp))

    def come_back(at: int) -> None:
        expect(at, BASE + inside)
        trial.check_wiped(used[0], min(used[1], before[RSP] + 8 - MARK_STACK))
        trial.leave_body()

    trial.inside, trial.is_exact = call, False


def as_jump(trial: Trial, path: CallPath, mark: Mark) -> None:
    """The entry point's function jumps on. A second frame here would pile up in a loop of such jumps."""
    emulator, before = trial.emulator, list[int]()

    def jump() -> None:
        before.extend(start_path(emulator, path, trial.body_rsp, arrive))

    def arrive(at: int) -> None:
        expect(at, path.target)
        check_same(path, before, emulator.general(), before[RSP])
        trial.dirty(before[RSP] + 8 - mark.reserve, before[RSP])
        trial.leave_body()

    trial.inside, trial.is_exact = jump, False
