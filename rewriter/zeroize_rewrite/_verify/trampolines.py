"""Runs every trampoline, stub and detour of a hardened image, on each processor level."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from zeroize_analysis.elf import Image
from zeroize_analysis.facts import Instruction
from zeroize_patches import memory
from zeroize_patches.abi import RED_ZONE
from zeroize_patches.processor import AVX, AVX512, SSE2
from zeroize_patches.specs import Entry
from zeroize_patches.trampolines import LEAST_LENGTH

from zeroize_rewrite._errors import VerificationError
from zeroize_rewrite._manifest import Manifest

from .bench import Bench, added_code
from .inner_paths import through_detour, through_stub
from .isolated_trial import trial_of
from .speculation import check_fences
from .stand_in import Trial
from .structure import check_structure
from .vector_model import BreachError

LEVELS = {SSE2: "SSE2", AVX: "AVX", AVX512: "AVX-512"}
_DETOUR_DEPTH = 1 << 16


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except BreachError as breach:
        raise VerificationError(f"{what}: {breach}") from None


def check_hardened(stock: Image, hardened: Image, manifest: Manifest) -> int:
    """Gives the number of runs."""
    with _blaming("the file"):
        check_structure(stock, hardened, manifest)
    code = added_code(hardened, manifest.code)
    names = {symbol.value: symbol.full_name for _, symbol in stock.exports}
    entries = [(manifest.code + offset, entry) for offset, entry in manifest.entries]
    if manifest.settings.speculative:
        reals = {hex(entry.real) for _, entry in entries}
        starts = [at + i.size for at, i in code.items() if i.mnemonic == "call" and i.text in reals]
        with _blaming("speculation"):
            check_fences(code, starts)
    runs = 0
    for level, level_name in LEVELS.items():
        bench, shapes = Bench(hardened, manifest.code, code, level), set[Entry]()
        if level == AVX512 and manifest.settings.isolation:
            bench.give_key(memory.addresses(manifest.data))
        for number, (address, entry) in enumerate(entries):
            with _blaming(f"{names.get(entry.real, f'sub_{entry.real:x}')} on {level_name}"):
                trial_of(bench, manifest.settings, entry, skew=number % 4 * 16).run(address)
                runs += 1
                if (shape := replace(entry, real=0, reserve=entry.reserve // 64, from_inside=None)) not in shapes:
                    shapes.add(shape)
                    runs += _check_shape(bench, manifest, address, entry)
        if level == AVX:  # these use no vector register
            runs += _check_inner_paths(bench, manifest, entries, code)
    return runs


def _check_shape(bench: Bench, manifest: Manifest, address: int, entry: Entry) -> int:
    """What depends only on the kind of trampoline: a caller that misaligns rsp, and signals."""
    trial_of(bench, manifest.settings, entry, skew=8).run(address)
    if manifest.settings.signals == "ignore":
        return 1
    for is_deep in (True, False):
        trial = trial_of(bench, manifest.settings, entry, skew=16 * is_deep)

        def interrupt(trial: Trial = trial, is_deep: bool = is_deep) -> None:
            trial.signal(trial.deepest + RED_ZONE if is_deep else trial.body_rsp)
            trial.leave_body()

        trial.inside = interrupt
        with _blaming(f"the function at {entry.real:#x}, after a signal on {LEVELS[bench.level]}"):
            trial.run(address)
    return 3


def _check_inner_paths(
    bench: Bench, manifest: Manifest, entries: list[tuple[int, Entry]], code: dict[int, Instruction]
) -> int:
    if not entries:
        return 0
    address, host = min(entries, key=lambda pair: (pair[1].copied is not None, pair[1].reserve))
    # Stubs push below rsp, so the body must have room. Every trampoline wipes at least this much.
    host = replace(host, reserve=max(host.reserve, LEAST_LENGTH))
    trampolines, runs = {entry.real: at for at, entry in entries}, 0
    for offset, stub in (pair for pair in manifest.stubs if not pair[1].release):
        for interposed in (False, True) if stub.slot and stub.target in trampolines else (False,):
            with _blaming(f"the stub at {manifest.code + offset:#x}"):
                trial = trial_of(bench, manifest.settings, host)
                through_stub(trial, manifest.code + offset, stub, trampolines.get(stub.target), interposed)
                trial.run(address, stub.reserve or 0)
                runs += 1
    for offset, detour in manifest.detours:
        with _blaming(f"the detour for {detour.start:#x}"):
            trial = trial_of(bench, manifest.settings, host)
            through_detour(trial, manifest.code + offset, detour, code)
            trial.run(address, _DETOUR_DEPTH + max(moved.reserve or 0 for moved in detour.instructions))
    return runs + len(manifest.detours)
