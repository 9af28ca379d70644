"""A pack from start to end: read the reports, join them, and say what they show."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

import msgspec

from zeroize_rewrite._contract import Grade
from zeroize_rewrite._core.options import Options
from zeroize_rewrite._reports.circumstances import now
from zeroize_rewrite._reports.envelope import tool_version
from zeroize_rewrite._reports.evidence import Claim, Evidence, HardenedFile, HardenedPackage, SearchRun
from zeroize_rewrite._reports.model import Choices
from zeroize_rewrite._reports.package import PackageReport
from zeroize_rewrite._reports.text import counted, listed, plain

from .claims import merged, sorted_claims
from .comparison import BeforeAndAfter
from .joining import FilePair, JoinedReports
from .sources import Sources

_SCOPE = (
    "This pack records tests that were run. It is not a certification, and claims none. "
    "It speaks only for the files with the hashes that it lists."
)
_NAMES_IN_TITLE = 3


def make_pack(sources: Sources) -> Evidence:
    joined = JoinedReports(sources)
    test, claims = BeforeAndAfter(joined), sorted_claims(joined)
    outcome, headline = test.conclusion()
    packages = [_package(source.number, source.document) for source in sources.of(PackageReport)]
    pack = Evidence(
        tool_version=tool_version(),
        date=now(),
        title=listed(test.subjects() or [each.name for each in packages or joined.pairs], _NAMES_IN_TITLE),
        scope=_SCOPE,
        outcome=outcome,
        headline=headline,
        secrets=test.rows,
        searches=test.runs,
        open_points=merged([*test.open_points(), *claims["open"]]),
        files=[_file(pair) for pair in joined.pairs],
        packages=packages,
        reports=sources.listed(),
        agreements=merged(joined.agreements),
        proved=merged(claims["proved"]),
        measured=merged([*map(_searched, test.runs), *claims["measured"]]),
        assumed=merged(claims["assumed"]),
        limits=merged([*test.limits(), *claims["limits"]]),
    )
    return as_plain_text(pack)


def as_plain_text(pack: Evidence) -> Evidence:
    return msgspec.convert(_as_plain_text(msgspec.to_builtins(pack)), Evidence)


def _as_plain_text(value: Any) -> Any:
    """Names come from binaries, and whoever shows the statement may obey a control character in one."""
    if isinstance(value, dict):
        return {plain(key): _as_plain_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_plain_text(each) for each in value]
    return plain(value) if isinstance(value, str) else value


def _searched(run: SearchRun) -> Claim:
    extent = f"the registers and {run.bytes_searched:,} bytes of {counted(run.processes, 'process', 'processes')}"
    text = f"{run.side.capitalize()} hardening, {listed(run.programs)} was searched {listed(run.moments)}: {extent}."
    return Claim(
        text if run.processes else f"{run.side.capitalize()} hardening, no process was searched.", [], [run.report]
    )


def _file(pair: FilePair) -> HardenedFile:
    grades = Counter(entry.grade for entry in pair.rewrite.entries) if pair.rewrite else Counter()
    return HardenedFile(
        name=pair.name,
        package=pair.package,
        stock=pair.stock,
        hardened=pair.hardened,
        direct=pair.rewrite.direct_output if pair.rewrite else None,
        grades={grade: grades[grade] for grade in get_args(Grade) if grades[grade]},
        options=list(_options(pair.rewrite.settings)) if pair.rewrite else [],
        reports=sorted(pair.cited),
    )


def _options(settings: Choices) -> Iterator[str]:
    defaults = Options()
    for name, value in msgspec.structs.asdict(settings).items():
        default = getattr(defaults, name, None)
        if value is None or (sorted(value) == sorted(default or ()) if isinstance(value, list) else value == default):
            continue
        label = name.replace("_", " ")
        if name == "profile":
            yield value
        elif value is True:
            yield label
        else:
            yield f"{label}: {', '.join(value) if isinstance(value, list) else value}"


def _package(number: int, report: PackageReport) -> HardenedPackage:
    name = " ".join(filter(None, (report.package_name, report.package_version)))
    return HardenedPackage(
        report=number, kind=report.kind, name=name, input=report.input, output=report.output, images=report.images
    )
