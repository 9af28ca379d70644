"""Which of a report's deep dependencies are gaps, once it is known what else was hardened."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from .model import DeepDependency, Report


def unsettled(report: Report) -> list[DeepDependency]:
    return [each for each in report.deep_dependencies if not each.settled]


def with_settled(
    report: Report, others: Sequence[Report], dropped: Collection[str] = (), hardened_names: Collection[str] = ()
) -> Report:
    """`others` are of the files that were hardened with it. `dropped` are the hashes of those that were left out.

    `hardened_names` are of libraries that were hardened too, and will take the place of the files that were analysed.
    The report's group gains the dependencies that joined it in a later round.
    """

    def settle(dependency: DeepDependency) -> DeepDependency:
        if dependency.name in hardened_names or any(_is_covered_by(dependency, other) for other in others):
            return replace(dependency, settled="hardened too")
        is_dropped = any(digest in dropped for digest in dependency.sha256)
        return replace(dependency, settled="dropped") if is_dropped else dependency

    settled = [each if each.settled else settle(each) for each in report.deep_dependencies]
    grown = (other.group for other in others if report.group and set(other.group) >= set(report.group))
    return replace(report, deep_dependencies=settled, group=max(grown, key=len, default=report.group))


def _is_covered_by(dependency: DeepDependency, other: Report) -> bool:
    """An entry point that `other` could not wrap or was told to skip is a matter for that report."""
    if other.input.sha256 not in dependency.sha256:
        return False
    names = {name.partition("@")[0] for entry in other.entries for name in (entry.name, *entry.aliases)}
    return other.boundary is None or bool(dependency.functions and names.issuperset(dependency.functions))


def remedy(dependency: DeepDependency) -> str:
    if dependency.sha256:
        return "the dependency as one more file in the same command, or `zeroize-rewrite app`"
    return "the dependency's file in the same command, --root, or `allowances.imports` in a --policy"
