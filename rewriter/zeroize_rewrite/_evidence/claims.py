"""Sorts what the reports say into what is proved, measured and assumed, the limits, and the open points."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from zeroize_rewrite._reports.app import AppRecord
from zeroize_rewrite._reports.audit import Audit
from zeroize_rewrite._reports.dependencies import with_settled
from zeroize_rewrite._reports.evidence import Claim
from zeroize_rewrite._reports.limits import limits_of, limits_of_packages
from zeroize_rewrite._reports.model import Allowance, DeepDependency, Report, Verification
from zeroize_rewrite._reports.package import PackageReport
from zeroize_rewrite._reports.search import Search
from zeroize_rewrite._reports.text import counted, listed, with_counts
from zeroize_rewrite._reports.vocabulary import AUDIT_LIMIT, SEARCH_LIMITS

from .joining import FilePair, JoinedReports
from .sources import Sources

Heading = Literal["open", "proved", "measured", "assumed", "limits"]
_Sentences = Iterator[tuple[Heading, str]]

_LONGEST_NOTE = 400
_OUTSIDE_CODE = {
    "simple": "memset and the like",
    "C library": "other functions of the C library",
    "dependency": "functions of other libraries",
    "unknown": "imports that were not found",
    "callback": "a callback",
    "lazy binding": "lazy binding",
    "policy": "functions that a policy names",
    "signal": "a signal handler",
    "own code": "the rest of the same file",
}
_HEAP = "The file itself does not wipe the heap"
_CERTIFICATE = "A FIPS 140 or Common Criteria certificate, or a signature, for a stock file does not cover its copy."


def sorted_claims(joined: JoinedReports) -> dict[Heading, list[Claim]]:
    claims: defaultdict[Heading, list[Claim]] = defaultdict(list)

    def add(sentences: _Sentences, about: list[str], reports: list[int]) -> None:
        for heading, text in sentences:
            claims[heading].append(Claim(text, about, reports))

    sources = joined.sources
    for search in joined.searches:
        add(_of_search(search.source.document), [], [search.source.number])
    for audit in sorted(sources.of(Audit), key=lambda source: source.document.hardened):
        library = audit.document.library
        add(_of_audit(audit.document), [joined.name_of(library.path, library.sha256)], [audit.number])
    for verified in sources.of(Verification):
        copy = verified.document.hardened
        add(_of_verification(verified.document), [joined.name_of(copy.path, copy.sha256)], [verified.number])
    rewrites = [pair.rewrite for pair in joined.pairs if pair.rewrite]
    for pair in joined.pairs:
        if pair.rewrite:
            add(_of_rewrite(with_settled(pair.rewrite, rewrites)), [pair.name], [pair.source.number])
        add(_what_is_missing(joined, pair), [pair.name], [])
    for app in sources.of(AppRecord):
        add(_of_app(app.document), [], [app.number])
    for package in sources.of(PackageReport):
        add(_of_package(package.document), [package.document.package_name], [package.number])
    if not joined.pairs and not sources.are_sides_known:
        claims["open"].append(Claim("No report of a rewrite is in the pack, so no hashes could be compared."))
    claims["limits"].append(Claim(_CERTIFICATE))
    return claims


def verdict_limits(sources: Sources) -> list[str]:
    """Those that the commands which hardened the files have named. A folder's record speaks for its reports."""
    found = [text for app in sources.of(AppRecord) for text in app.document.limits]
    in_folders = {copy.copy_sha256 for app in sources.of(AppRecord) for copy in app.document.copies}
    alone = [each.document for each in sources.of(Report) if each.document.output.sha256 not in in_folders]
    packages = [each.document for each in sources.of(PackageReport)]
    return [*dict.fromkeys([*found, *limits_of(alone), *limits_of_packages(packages)])]


def merged(claims: Iterable[Claim]) -> list[Claim]:
    """What several files or reports have in common is said once."""
    same: defaultdict[str, list[Claim]] = defaultdict(list)
    for claim in claims:
        same[claim.text].append(claim)
    return [
        Claim(
            text,
            list(dict.fromkeys(name for claim in group for name in claim.about)),
            sorted({number for claim in group for number in claim.reports}),
        )
        for text, group in same.items()
    ]


def _notes(notes: Iterable[str]) -> _Sentences:
    for note in notes:
        yield "limits", f"Note: {note}." if len(note) <= _LONGEST_NOTE else f"Note: {_start_of(note)}"


def _of_limit(text: str) -> tuple[Heading, str]:
    return "limits", f"{text[:1].upper()}{text[1:]}."


def _start_of(note: str) -> str:
    return f"{note[:_LONGEST_NOTE].rpartition(' ')[0]} ... The rest is in the report."


def _of_search(report: Search) -> _Sentences:
    yield from (("limits", text) for text in SEARCH_LIMITS)
    yield "limits", "No report holds a secret, so the secrets of two searches are matched by name and not by value."
    if any(secret.state for secret in report.secrets):
        yield (
            "limits",
            "Only keys that pass through a listed function are learned. Live copies of a key in use do not count.",
        )
    yield from _notes(report.notes)


def _of_audit(report: Audit) -> _Sentences:
    called = [entry for entry in report.entries if entry.calls]
    calls, dirty = sum(entry.calls for entry in called), [entry for entry in called if entry.dirty_calls]
    result = f"{sum(entry.dirty_calls for entry in dirty):,} left" if dirty else "None was seen to leave"
    yield (
        "measured",
        f"{'Hardened' if report.hardened else 'Stock'}, in a run of {report.program}: {counted(calls, 'call')} to "
        f"{len(called):,} of {counted(len(report.entries), 'entry point')} ran natively. {result} something on the "
        f"stack or in the registers ({report.registers_seen}).",
    )
    if exposing := [entry.name for entry in called if entry.secrets]:
        heading: Heading = "open" if report.hardened else "measured"
        yield heading, f"{'Hardened' if report.hardened else 'Stock'}: a given secret was left by {listed(exposing)}."
    if not report.hardened:
        return
    if dirty:
        yield "open", f"The audit of the hardened file found residue after {listed([entry.name for entry in dirty])}."
    unobserved = sum((Counter(entry.unobserved) for entry in called), Counter())
    for reason, count in unobserved.items():
        yield "open", f"The audit could not judge {counted(count, 'call')}: {reason}."
    if report.exit_status:
        yield "open", f"The audited command failed with status {report.exit_status}."
    if not called:
        yield "open", "The audited command never called the hardened file."
    if unlisted := [f"{entry.name} at {entry.address:#x}" for entry in called if entry.unlisted]:
        yield "open", f"The program entered the code by a way that hardening does not cover: {listed(unlisted)}."
    if not report.guarded:
        yield "open", "The audit watched only the entry points that the hardened file lists."
    yield "limits", AUDIT_LIMIT
    if unsettled := [entry.name for entry in called if entry.possible_results]:
        yield "limits", f"The audit did not judge the registers that may hold a result of {listed(unsettled)}."
    yield from _notes(report.notes)


def _of_verification(report: Verification) -> _Sentences:
    if report.proof is None:
        yield "open", "`verify` neither proved nor emulated its added code; harden the stock file again."
    else:
        yield (
            "proved",
            "Every loaded byte equals the stock file's, or lies in a listed change that decodes to its stated target, "
            "or in added code that matches the file's own list of it.",
        )
        if report.proof.proved:
            yield (
                "proved",
                "For all contents of the registers and the stack, this added code passes arguments and results on, "
                f"and leaves zero what it is to clear: {with_counts(report.proof.proved)}.",
            )
            yield (
                "assumed",
                "The proof trusts z3, the decoder iced-x86, its own model of the instructions, and the psABI.",
            )
            yield (
                "limits",
                "The proof is of the added code only. It leaves out exceptions, private stacks and the heap wipe.",
            )
        if report.proof.not_proved:
            yield "limits", f"This added code is not proved: {with_counts(report.proof.not_proved)}."
    if ran := [body for body in report.bodies if body.calls]:
        yield (
            "measured",
            f"In an emulator, {len(ran):,} of {counted(len(report.bodies), 'entry point')} that `verify` tried ran to "
            f"their return, in {counted(sum(body.calls for body in ran), 'call')}. They gave the stock results and "
            f"left nothing. In the stock file, {sum(b.stock_left_residue for b in ran):,} of them left something.",
        )
    if compared := [timing for timing in report.timings or () if timing.calls]:
        entries = counted(len(compared), "entry point")
        yield "measured", f"Hardening added no branch or address that depends on a secret, in the {entries} compared."
    if dependent := [timing.name for timing in report.timings or () if timing.dependences]:
        yield (
            "limits",
            f"The vendor's own code has a branch or an address that depends on a secret in {listed(dependent)}.",
        )
    yield from _notes(report.notes)


def _of_rewrite(report: Report) -> _Sentences:
    yield from (("open", f"The wipe was weakened: {text}.") for text in report.weakened)
    if uncovered := [entry for entry in report.entries if entry.grade == "uncovered"]:
        yield "open", f"{counted(len(uncovered), 'entry point')} could not be hardened; the limits name each."
        yield from (("limits", f"{entry.name} is not wiped: {entry.reason}.") for entry in uncovered)
    yield from map(_of_dependency, report.deep_dependencies)
    for each in report.allocators:
        yield from (("open", f"An allocator is not wholly wiped: in {each.name}, {gap}.") for gap in each.gaps)
    waived: defaultdict[str, list[str]] = defaultdict(list)
    for entry in (entry for entry in report.entries if entry.grade == "waived"):
        waived[entry.reason].append(entry.name)
    for reason, names in waived.items():
        yield "limits", f"Left out on purpose, and not wiped: {listed(names)} ({reason})."
    if part := report.boundary:
        yield (
            "limits",
            f"Only {part.functions:,} of {part.in_file:,} functions are hardened, found by {listed(part.found_by)}.",
        )
    if shared := [entry.name for entry in report.entries if entry.not_isolated]:
        yield "open", f"These were to run on a private stack, and do not: {listed(shared)}."
    if keeping := [entry.name for entry in report.entries if entry.kept]:
        yield "limits", f"A register that may hold a result is not cleared after {listed(keeping)}."
    yield from map(_of_limit, report.limits)
    runs = counted(report.verified_runs, "run")
    yield "measured", f"In an emulator, the added code cleaned up after synthetic function bodies, in {runs}."
    if (real := report.real_code) and real.returned:
        yield "measured", f"There the real code of {counted(real.returned, 'entry point')} gave the stock results."
    if (check := report.cross_check) and not check.not_run:
        yield (
            "measured",
            f"A second call graph, by {check.engine}, goes no deeper than the analysis in any of "
            f"{counted(check.functions, 'function')}. It leaves out what lies beyond "
            f"{counted(len(check.unfollowed), 'place')} that it could not follow.",
        )
    else:
        yield "limits", "The depths of the stack were not checked against a second call graph."
    yield "assumed", "The analysis found every entry point, and the most stack that each can use. An audit tests that."
    for text in report.assumptions:  # the heap may well be wiped by other means, as `app` does
        yield "limits" if "not wiped" in text else "assumed", text.replace("The heap is not wiped", _HEAP)
    if reaching := sum(entry.grade == "assumed" for entry in report.entries):
        yield (
            "assumed",
            f"{counted(reaching, 'entry point')} can reach outside code, whose allowance of stack is at most "
            f"this many bytes: {_largest(report.allowances)}.",
        )
    yield from _notes(report.notes)


def _of_dependency(dependency: DeepDependency) -> tuple[Heading, str]:
    if dependency.settled == "hardened too":
        return "assumed", f"The hardened copy of {dependency.name} is loaded too, and wipes for itself."
    if dependency.settled == "dropped":
        return "limits", f"The dependency {dependency.name} was left out on purpose: {dependency.reason}."
    return "open", f"The dependency {dependency.name} is not hardened: {dependency.reason}."


def _largest(allowances: Iterable[Allowance]) -> str:
    largest: Counter[str] = Counter()
    for allowance in allowances:
        kind = _OUTSIDE_CODE.get(allowance.kind or "", "any of it")
        largest[kind] = max(largest[kind], allowance.size)
    return ", ".join(f"{size:,} for {kind}" for kind, size in largest.items())


def _what_is_missing(joined: JoinedReports, pair: FilePair) -> _Sentences:
    sources, hashes = joined.sources, {pair.hardened.sha256, pair.direct_sha256} - {None}
    verified = hashes & {source.document.hardened.sha256 for source in sources.of(Verification)}
    if pair.rewrite is None:
        yield "open", "The report of its rewrite is not in the pack, so what was left out of it is not known."
    if not verified:
        yield "limits", "No report of `verify` is in the pack, so nothing is proved."
    elif pair.direct_sha256 and pair.direct_sha256 not in verified:  # its report covers both files
        yield "limits", "No report of `verify` on the direct copy is in the pack, so only `app` has checked its calls."
    if not any(source.document.library.sha256 in hashes for source in sources.of(Audit)):
        yield "limits", "No audit of the hardened file is in the pack."
    after = [search for search in joined.searches if search.side == "after" and search.is_checked]
    if after and not any(file.sha256 in hashes for search in after for file in search.source.document.files):
        yield "limits", "No searched process had loaded the hardened file."


def _of_app(record: AppRecord) -> _Sentences:
    yield from (("open", f"`app` left a gap: {gap}.") for gap in record.gaps)
    yield from map(_of_limit, record.limits)
    if record.left_stock:
        yield "limits", f"These hold crypto and were left as they are: {listed(record.left_stock)}."
    yield (
        "assumed",
        "The program is started through the `run` of `app`. That loads the copies, and a heap wipe which zeroes "
        "blocks as they are freed.",
    )
    yield "limits", "Once a stock file is updated, `run` loads the update, which is not hardened and not covered here."


def _of_package(report: PackageReport) -> _Sentences:
    yield from (("open", f"The package has a gap: {gap}.") for gap in report.gaps)
    for member in (member for member in report.members if member.outcome != "hardened"):
        yield "limits", f"{member.path} was left as it is: {member.why_not or member.outcome}."
    yield from map(_of_limit, report.limits)
    if report.dropped_signatures:
        yield "limits", f"These signatures were dropped: {listed(report.dropped_signatures)}."
    yield from _notes(report.notes)
