"""Runs every trampoline, stub and detour of a hardened image, on each processor level."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Instruction
from zeroize_patches.specs import Trampoline
from zeroize_patches.x86_64 import memory
from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.processor import AVX, AVX512, SSE2
from zeroize_patches.x86_64.wiping.trampolines import LEAST_LENGTH, wipe_length

from zeroize_rewrite._errors import VerificationError
from zeroize_rewrite._inputs.manifest import Manifest

from .inner_paths import through_detour, through_stub
from .isolated_trial import trial_of
from .speculation import check_fences
from .stand_in import Trial
from .structure import check_structure
from .trampoline_emulator import TrampolineEmulator, added_code
from .vector_model import BreachError

LEVELS = {SSE2: "SSE2", AVX: "AVX", AVX512: "AVX-512"}
_DETOUR_DEPTH = 1 << 16
_WORTH_FORKING = 200
# In a worker: its jobs, which it gets by the fork itself rather than by pickling the image.
_inherited: list[Callable[[], int]] = []


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except BreachError as breach:
        raise VerificationError(f"{what}: {breach}") from None


def check_hardened(stock: Image, hardened: Image, manifest: Manifest, processes: int = 1) -> int:
    """Gives the number of runs. More than one process means forking, which only a program without threads may do."""
    with _blaming("the file"):
        check_structure(stock, hardened, manifest)
    code = added_code(hardened, manifest.code)
    if manifest.settings.speculative:
        reals = {hex(entry.real) for _, entry in manifest.entries}
        starts = [at + i.size for at, i in code.items() if i.mnemonic == "call" and i.text in reals]
        with _blaming("speculation"):
            check_fences(code, starts)
    names = {symbol.value: symbol.full_name for _, symbol in stock.exports}
    jobs = [partial(_check_level, hardened, manifest, code, names, level) for level in LEVELS]
    jobs.append(partial(_check_inner_paths, hardened, manifest, code))
    if processes == 1 or len(manifest.entries) < _WORTH_FORKING:
        return sum(job() for job in jobs)
    with ProcessPoolExecutor(min(processes, len(jobs)), get_context("fork"), _inherited.extend, (jobs,)) as pool:
        return sum(pool.map(_run_inherited, range(len(jobs))))


def _run_inherited(index: int) -> int:
    return _inherited[index]()


def _check_level(
    hardened: Image, manifest: Manifest, code: dict[int, Instruction], names: dict[int, str], level: int
) -> int:
    emulator, shapes, runs = TrampolineEmulator(hardened, manifest.code, code, level), set(), len(manifest.entries)
    if level == AVX512 and manifest.settings.isolation:
        emulator.give_key(memory.addresses(manifest.data))
    for number, (offset, entry) in enumerate(manifest.entries):
        with _blaming(f"{names.get(entry.real, f'sub_{entry.real:x}')} on {LEVELS[level]}"):
            trial_of(emulator, manifest.settings, entry, skew=number % 4 * 16).run(manifest.code + offset)
            if (shape := (wipe_length(entry), entry.copied, entry.isolated)) not in shapes:
                shapes.add(shape)
                runs += _check_shape(emulator, manifest, manifest.code + offset, entry)
    return runs


def _check_shape(emulator: TrampolineEmulator, manifest: Manifest, address: int, entry: Trampoline) -> int:
    """What depends only on the kind of trampoline: a caller that misaligns rsp, and signals."""
    trial_of(emulator, manifest.settings, entry, skew=8).run(address)
    if manifest.settings.signals == "ignore":
        return 1
    for is_deep in (True, False):
        trial = trial_of(emulator, manifest.settings, entry, skew=16 * is_deep)

        def interrupt(trial: Trial = trial, is_deep: bool = is_deep) -> None:
            trial.signal(trial.deepest + RED_ZONE if is_deep else trial.body_rsp)
            trial.leave_body()

        trial.inside = interrupt
        with _blaming(f"the function at {entry.real:#x}, after a signal on {LEVELS[emulator.level]}"):
            trial.run(address)
    return 3


def _check_inner_paths(hardened: Image, manifest: Manifest, code: dict[int, Instruction]) -> int:
    """On one level only: these use no vector register."""
    entries = [(manifest.code + offset, entry) for offset, entry in manifest.entries]
    emulator = TrampolineEmulator(hardened, manifest.code, code, AVX)
    if not entries:
        return 0
    address, host = min(entries, key=lambda pair: (pair[1].copied is not None, pair[1].reserve))
    # Stubs push below rsp, so the body must have room. Every trampoline wipes at least this much.
    host = replace(host, reserve=max(host.reserve, LEAST_LENGTH))
    trampolines, runs = {entry.real: at for at, entry in entries}, 0
    for offset, stub in (pair for pair in manifest.stubs if not pair[1].release):
        for interposed in (False, True) if stub.slot and stub.target in trampolines else (False,):
            with _blaming(f"the stub at {manifest.code + offset:#x}"):
                trial = trial_of(emulator, manifest.settings, host)
                through_stub(trial, manifest.code + offset, stub, trampolines.get(stub.target), interposed)
                trial.run(address, stub.reserve or 0)
                runs += 1
    for offset, detour in manifest.detours:
        with _blaming(f"the detour for {detour.start:#x}"):
            trial = trial_of(emulator, manifest.settings, host)
            through_detour(trial, manifest.code + offset, detour, code)
            trial.run(address, _DETOUR_DEPTH + max(moved.reserve or 0 for moved in detour.instructions))
    return runs + len(manifest.detours)
