"""What the report says of a boundary that is only a part of its file."""

from collections.abc import Iterator

from zeroize_rewrite._core.plan.analysed import AnalysedLibrary
from zeroize_rewrite._reports.model import BoundaryFacts


def describe_boundary(library: AnalysedLibrary) -> BoundaryFacts | None:
    part = library.part
    if part is None:
        return None
    name = library.program.name
    return BoundaryFacts(
        found_by=list(part.selection.found_by),
        functions=len(part.selection.members),
        analysed=len(library.program.functions),
        in_file=len(part.xrefs.functions),
        every_function=library.options.every_function,
        left_out={name(at): "it leads to too much other code" for at in sorted(part.selection.left_out)}
        | {name(at): why for at, why in sorted(part.dropped.items())},
    )


def boundary_notes(library: AnalysedLibrary) -> Iterator[str]:
    facts = describe_boundary(library)
    if facts and facts.left_out:
        yield (
            f"functions next to the crypto code that do not wipe their own frames ({len(facts.left_out)}):"
            f" {', '.join(facts.left_out)}"
        )
