"""Plans a rewrite, and picks out what it would do for one entry point."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.program.pipeline import function_names
from zeroize_analysis.x86_64.decode import RIP, Decoder, operation
from zeroize_patches.x86_64 import memory
from zeroize_patches.x86_64.wiping.trampolines import entry_label

from zeroize_rewrite._core.describe.rewrite import describe
from zeroize_rewrite._core.knowledge.policy import require_match
from zeroize_rewrite._core.manifest import read_manifest
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._core.patch.apply import Hardened, apply_plan
from zeroize_rewrite._core.plan.analysed import AnalysedLibrary, analyse_library, check_user_names
from zeroize_rewrite._core.plan.cross_check import CheckedPlan, make_checked_plan
from zeroize_rewrite._core.refusals import check_rewritable
from zeroize_rewrite._errors import InputError, translated
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.model import Entry, Report
from zeroize_rewrite._system.locate import locate, read_library


@dataclass(frozen=True)
class Explanation:
    checked: CheckedPlan
    report: Report
    entry: Entry
    listing: list[str]  # of the trampoline; empty without one


def explain(name: str, symbol: str, options: Options, progress: Progress) -> Explanation:
    path = locate(name)
    image = read_library(path)
    with translated(path):
        if manifest := read_manifest(image):
            raise InputError(
                f"{path}: it is already hardened; explain the stock library that it was made from"
                f" (SHA-256 {manifest.stock_sha256}), with the same options"
            )
        check_rewritable(path, image)
        _check_name(image, symbol)
        progress.begin(f"analysing {path}")
        library = analyse_library(path, image, options, progress=progress)
        check_user_names([library])
        checked = make_checked_plan(library, progress)
        hardened = apply_plan(checked.plan, image, library.frames)
        report = describe(checked, hardened, Path(path.name), written=False, runs=0, real_code=None, notes=[])
        entry = _find(library, report, symbol)
        return Explanation(checked, report, entry, [] if entry.trampoline is None else [*_listing(hardened, entry)])


def _check_name(image: Image, symbol: str) -> None:
    """Before the analysis, so that a mistake costs no time."""
    known = {*function_names(image).values(), *(each.full_name for _, each in image.exports)}
    if symbol in known or symbol.startswith(("0x", "sub_")):
        return
    for other in image.symbols:
        if other.name == symbol and not image.is_code(other.value):
            kind = "a variable" if other.defined else "imported from another library"
            raise InputError(f"{symbol!r} is {kind}; name one of this library's functions")
    require_match(symbol, known, "the symbol")
    raise InputError(f"{symbol!r} is a glob; name one function")


def _find(library: AnalysedLibrary, report: Report, symbol: str) -> Entry:
    try:
        return report.entry(symbol)
    except KeyError:
        address = library.knowledge.address(symbol, "the symbol")
    for entry in report.entries:
        if address in (entry.address, entry.trampoline):
            return entry
    raise InputError(
        f"{symbol!r} is not an entry point: it is not exported, and no pointer to it reaches the caller."
        " Explain an export that calls it, or add it with --entry"
    )


def _listing(hardened: Hardened, entry: Entry) -> Iterator[str]:
    """Read back from the hardened file, so that it shows what would run."""
    code, label = hardened.manifest.code, entry_label(entry.address)
    names = {address: name for name, address in memory.addresses(hardened.manifest.data).items()}
    names |= {code + offset: name for name, offset in reversed(hardened.assembly.labels.items())}
    names |= {entry.address: f"{entry.name} (the real function)"}
    names |= {
        at: f"{entry.name} (the real function)"
        for at, real in hardened.manifest.bodies.items()
        if real == entry.address
    }
    routine = next(routine for routine in hardened.assembly.routines if routine.name == label)
    address, decoder = code + routine.start, Decoder(Image(hardened.data))
    names[address] = label
    while address < code + routine.end and (found := decoder.at(address)):
        if address in names:
            yield f"{names[address]}:"
        op, target = operation(found.mnemonic, found.text), None
        if op.memory and op.memory.base == RIP:
            target = address + found.size + op.memory.displacement
        elif op.is_branch and op.operands and isinstance(op.operands[0], int):
            target = op.operands[0]
        comment = f"; {names[target]}" if target in names else ""
        yield f"  {address:8x}  {f'{found.mnemonic} {found.text}':44}{comment}".rstrip()
        address += found.size
