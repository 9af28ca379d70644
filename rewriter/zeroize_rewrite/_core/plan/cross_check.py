"""Compares the analysis with angr's call graph. It adopts missing calls, and stops if our depths are too low."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from zeroize_analysis.cross_check.adoption import Adoption, adopt
from zeroize_analysis.cross_check.comparison import SecondBound, excesses, second_bounds
from zeroize_analysis.cross_check.run import SecondOpinion, second_opinion
from zeroize_analysis.program.bounds import Bounded
from zeroize_analysis.program.engine import EngineError

from zeroize_rewrite._errors import VerificationError
from zeroize_rewrite._progress import Progress

from .analysed import AnalysedLibrary, with_room
from .part_entries import settle_part_entries
from .plan import Plan, make_plan

# angr takes about a minute for this much code.
MOST_CODE_UNASKED = 1 << 20


@dataclass(frozen=True)
class CheckedPlan:
    library: AnalysedLibrary  # with what was adopted
    plan: Plan
    opinion: SecondOpinion | None = None
    not_run: str | None = None  # why there is no opinion
    adopted: tuple[Adoption, ...] = ()
    second_bounds: Mapping[int, SecondBound] = field(default_factory=dict)


def make_checked_plan(library: AnalysedLibrary, progress: Progress) -> CheckedPlan:
    image, is_asked = library.image, library.options.cross_check
    if not library.program.functions:
        return _unchecked(library, "the boundary is empty")
    if not is_asked and sum(end - start for start, end in image.code_ranges) > MOST_CODE_UNASKED:
        return _unchecked(library, "there is over 1 MiB of code; --cross-check runs it")
    progress.begin(f"cross-checking {library.path} with angr")
    try:
        opinion = second_opinion(
            image, library.frames, library.program, library.part.as_imports if library.part else None
        )
    except EngineError as error:
        why = f"angr failed on this file ({error})"
        if is_asked:
            raise VerificationError(f"{library.path}: {why}; without --cross-check that is only reported") from None
        return _unchecked(library, why)
    program, adopted = adopt(library.program, opinion, library.assumptions.depths)
    if adopted:
        program, room = with_room(image, program, library.part, library.assumptions.depths)
        library = replace(library, program=program, room=room)
    library = settle_part_entries(library)
    plan = make_plan(library)
    bounds = second_bounds(opinion.frames, library.assumptions, plan.depths.reserves.dying_calls)
    _check_depths(library, plan, opinion, bounds)
    return CheckedPlan(library, plan, opinion, None, adopted, bounds)


def _unchecked(library: AnalysedLibrary, why: str) -> CheckedPlan:
    library = settle_part_entries(library)
    return CheckedPlan(library, make_plan(library), not_run=why)


def _check_depths(
    library: AnalysedLibrary, plan: Plan, opinion: SecondOpinion, bounds: Mapping[int, SecondBound]
) -> None:
    """Nothing is claimed of a function that no wrapped entry point reaches, or whose depth is declared or unknown."""
    program = library.program
    claimed = sorted(plan.boundary.protected - library.assumptions.depths.keys())
    claimed = [address for address in claimed if not program.functions[address].lost]

    def disagreement(address: int, how: str) -> VerificationError:
        return VerificationError(
            f"{library.path}: the two analyses disagree on {program.name(address)}: {how}. Please report this;"
            " to go on, give that function a `depth` in a --policy"
        )

    for address in claimed:
        for what, site, first, second in excesses(program.functions[address], opinion.frames[address]):
            raise disagreement(address, f"{what} at {site:#x} is {second} bytes by angr's graph, and {first} by ours")
    for address in claimed:
        ours, (size, unfollowed) = plan.depths.bounds[address], bounds[address]
        if isinstance(ours, Bounded) and (size is None or size > ours.size):
            theirs = unfollowed if size is None else f"a bound of {size} bytes"
            raise disagreement(address, f"angr's graph has {theirs}, and ours a bound of {ours.size}")
