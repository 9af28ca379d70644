"""The analysis from end to end: find the functions, summarise each, then settle where their pointers lead."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import FUNC
from zeroize_analysis.elf.unknowns import check_relocations
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import Program
from zeroize_analysis.x86_64.decode import Decoder
from zeroize_analysis.x86_64.targets import Targets

from .builder import DeclaredTargets, ProgramBuilder
from .discovery import FunctionDiscovery
from .summaries import Advance, Summaries


def function_names(image: Image) -> dict[int, str]:
    local = {s.value: s.name for s in image.local_symbols if s.type == FUNC and s.defined and s.name}
    return local | {symbol.value: symbol.full_name for _, symbol in reversed(image.exports)}


def analyse(
    image: Image,
    frames: UnwindTables,
    entries: Iterable[int] = (),
    declared_targets: DeclaredTargets = lambda _: None,
    also: Iterable[int] = (),
    only_entries: bool = False,
    large_frame: int = 4096,
    processes: int = 1,
    advance: Advance = lambda done, total: None,
    as_imports: Mapping[int, str] = MappingProxyType({}),
    consults_angr: bool = False,
) -> Program:
    """`entries` and `also` are functions that the user names. `declared_targets` says where indirect calls lead.

    With `only_entries` nothing else is looked at, and so every pointer counts as open, except an IFUNC's slot.
    angr is then asked about the jump tables only with `consults_angr`.
    A call to one of `as_imports` is not followed, and counts as a call to the import of that name.
    A frame of `large_frame` bytes or more that only some paths make counts as a marked write to rsp.
    With more than one of `processes` this process forks. `advance` is told how many functions have been walked.
    """
    check_relocations(image)
    entries = set(entries)
    targets = Targets(image, frames, Decoder(image, frames=frames), as_imports)
    targets.starts |= {*entries, *also}
    discovery = FunctionDiscovery(targets, Summaries(targets, large_frame, processes, advance))
    if only_entries:
        discovery.add_with_choices(entries)
        if consults_angr:
            discovery.add_cases_from_angr()
    else:
        discovery.add_everything(entries)
    builder = ProgramBuilder(discovery, entries, declared_targets, is_whole=not only_entries)
    return builder.program(function_names(image))
