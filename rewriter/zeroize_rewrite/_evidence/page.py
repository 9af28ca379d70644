"""A pack as a page. It has no script and hides nothing, so that it prints whole and reads the same anywhere."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from zeroize_rewrite._reports.evidence import (
    Claim,
    Evidence,
    HardenedFile,
    HardenedPackage,
    SearchRun,
    SecretRow,
    SecretTally,
    Side,
)
from zeroize_rewrite._reports.model import File
from zeroize_rewrite._reports.package import PackageFile
from zeroize_rewrite._reports.page import Content, page, tag
from zeroize_rewrite._reports.text import counted, listed
from zeroize_rewrite._reports.vocabulary import GRADES

from .markup import cited, section, table, with_code
from .rounds_page import cost, learned_keys, rounds
from .statement import statement

_ROWS_ON_FIRST_SCREEN, _PLACES_IN_A_CELL, _NAMES_IN_A_CELL = 6, 3, 4
_SIDES: tuple[Side, ...] = ("before", "after")
_OUTCOMES = {
    "gone": "None of the secrets was found after hardening",
    "left": "Secrets are left after hardening",
    "not shown": "The test is not conclusive",
    "failed": "The hardened program did not work",
}


def evidence_page(pack: Evidence) -> str:
    of_check = [rounds(pack), cost(pack), learned_keys(pack)] if pack.rounds else None
    main = tag(
        "main.pack", _first_screen(pack), of_check, _files(pack), _reports(pack), _claims(pack), _every_secret(pack)
    )
    return page(f"Key destruction evidence: {pack.title}", main, "statement", statement(pack))


def _date(date: str) -> str:
    return date.replace("T", " ").replace("Z", " UTC")


def _first_screen(pack: Evidence) -> Element:
    tone = "good" if pack.is_conclusive else "bad" if pack.outcome in ("left", "failed") else "doubtful"
    points = f", with {counted(len(pack.open_points), 'open point')}" if pack.open_points else ""
    return tag(
        "section",
        tag("p.kicker", "Key destruction evidence"),
        tag("h1", pack.title),
        tag("p", f"Hardened: {_versions(pack)}.") if pack.files else None,
        tag("p.faint", f"Made on {_date(pack.date)} by zeroize-rewrite {pack.tool_version}. {pack.scope}"),
        tag(
            f"div.outcome.{tone}",
            tag("strong", _OUTCOMES[pack.outcome], points),
            tag("p", pack.headline),
            id="outcome",
        ),
        _test(pack) if pack.searches else None,
        tag("div", tag("h2", "Open points"), _claim_list(pack.open_points), id="open") if pack.open_points else None,
        id="test",
    )


def _versions(pack: Evidence) -> str:
    names: defaultdict[str | None, list[str]] = defaultdict(list)
    for file in pack.files:
        names[file.package].append(file.name)
    groups = [listed(each, _NAMES_IN_A_CELL) + (f" ({package})" if package else "") for package, each in names.items()]
    more = [f"and {len(groups) - _NAMES_IN_A_CELL:,} more packages"] if len(groups) > _NAMES_IN_A_CELL else []
    return "; ".join([*groups[:_NAMES_IN_A_CELL], *more])


def _test(pack: Evidence) -> Content:
    fits = len(pack.secrets) <= _ROWS_ON_FIRST_SCREEN
    shown = pack.secrets if fits else pack.secrets[: _ROWS_ON_FIRST_SCREEN - 1]
    rows: list[Content] = [[tag("th", tag("code", row.name), scope="row"), _sides(row)] for row in shown]
    if rest := pack.secrets[len(shown) :]:
        before, after = (_total([getattr(row, side) for row in rest]) for side in _SIDES)
        label = tag("a", f"{len(rest):,} more, listed at the end", href="#secrets")
        rows.append([tag("th", label, scope="row"), _sides(SecretRow("", before, after))])
    runs = [tag("td.faint", _runs(pack, side)) for side in _SIDES]
    rows.append([tag("th.faint", "What was searched", scope="row"), runs])
    return [
        tag("p", "The test: let the program use its secrets, then search all of its memory and registers for them."),
        table("comparison", ["Secret", "Before hardening", "After hardening"], rows),
    ]


def _total(totals: Sequence[SecretTally | None]) -> SecretTally | None:
    present = [counts for counts in totals if counts]
    sought, found = sum(counts.sought for counts in present), sum(counts.found for counts in present)
    return SecretTally(sought=sought, found=found, copies=[c for t in present for c in t.copies]) if present else None


def _sides(row: SecretRow) -> list[Element]:
    return [_count_cell(row.before, "plain"), _count_cell(row.after, "good")]


def _count_cell(counts: SecretTally | None, tone_if_empty: str) -> Element:
    if counts is None:
        return tag("td.doubtful", tag("b", "Not searched for"))
    if not counts.found:
        return tag(
            f"td.{tone_if_empty}", tag("b", "Not found" if counts.sought == 1 else f"None of {counts.sought:,} found")
        )
    places: Counter[str] = Counter()
    for copies in counts.copies:
        places[copies.place] += copies.count
    where = listed(
        [f"{counted(count, 'copy', 'copies')} in {place}" for place, count in places.most_common()], _PLACES_IN_A_CELL
    )
    found = "Found" if counts.sought == 1 else f"{counts.found:,} of {counts.sought:,} found"
    return tag("td.bad", tag("b", found), f": {where}")


def _runs(pack: Evidence, side: Side) -> Content:
    runs = [run for run in pack.searches if run.side == side]
    if pack.rounds and len(runs) > 1:
        return [_run(pack, runs[0]), tag("p", tag("a", f"And {counted(len(runs) - 1, 'more round')}.", href="#rounds"))]
    return [_run(pack, run) for run in runs]


def _run(pack: Evidence, run: SearchRun) -> Element:
    what = f"{listed(run.programs, _NAMES_IN_A_CELL)}, {listed(run.moments)}, {run.bytes_searched / 1e6:,.1f} MB. "
    if run.side_from == "user":
        loaded = "Its files were not checked. "
    elif run.hardened_files:
        wipe = ", and the heap wipe" if run.wipes_heap else ""
        loaded = f"It had loaded the hardened {listed(run.hardened_files, _NAMES_IN_A_CELL)}{wipe}. "
    else:
        loaded = "It had loaded no hardened file. "
    circumstances = pack.reports[run.report - 1].circumstances
    date = f"{_date(circumstances.date)} " if circumstances else None
    return tag("p", what, loaded, tag("br"), date, cited([run.report]))


def _facts(*pairs: tuple[str, Content]) -> Element:
    return tag("dl", ([tag("dt", name), tag("dd", value)] for name, value in pairs if value))


def _hashed(file: File | PackageFile) -> Content:
    size = "" if file.size is None else f", {file.size:,} bytes"
    return [tag("div", file.path, size), tag("code.hash", f"SHA-256 {file.sha256}") if file.sha256 else None]


def _files(pack: Evidence) -> Element:
    return section(
        "files",
        "Files",
        "A stock file is the vendor's. In its hardened copy, each function by which the crypto code is entered, "
        "an entry point, clears the registers and zeroes the stack that it used as it returns.",
        map(_package, pack.packages),
        map(_file, pack.files) if pack.files else tag("p", "No report says which files were hardened."),
    )


def _package(package: HardenedPackage) -> Element:
    images = [
        (
            "Image",
            [tag("div", ", ".join(image.names)), tag("code.hash", f"{image.input_id} became {image.output_id}")],
        )
        for image in package.images
    ]
    facts = _facts(("Stock", _hashed(package.input)), ("Hardened", _hashed(package.output)), *images)
    return tag("article", tag("h3", f"{package.name} ({package.kind}) ", cited([package.report])), facts)


def _file(file: HardenedFile) -> Element:
    grades = "; ".join(f"{count:,} {GRADES[grade]}" for grade, count in file.grades.items())
    facts = _facts(
        ("Package", file.package or "not known"),
        ("Stock", _hashed(file.stock)),
        ("Hardened", _hashed(file.hardened)),
        *([("Its direct copy", _hashed(file.direct))] if file.direct else []),
        ("Entry points", grades and f"{sum(file.grades.values()):,} in all: {grades}"),
        ("Settings", "; ".join(file.options)),
        ("Reports", cited(file.reports)),
    )
    return tag("article", tag("h3", file.name), facts)


def _reports(pack: Evidence) -> Element:
    machines: defaultdict[str, list[int]] = defaultdict(list)
    rows = []
    for report in pack.reports:
        if ran := report.circumstances:
            machines[f"{ran.processor} ({', '.join(ran.features)}); {ran.system}"].append(report.number)
        rows.append(
            [
                tag("td", f"[{report.number}]", id=f"report-{report.number}"),
                tag("td", report.kind, tag("div.faint", report.tool_version)),
                tag("td", report.file.path, tag("code.hash", report.file.sha256)),
                tag("td", _date(ran.date) if ran else tag("span.faint", "not recorded")),
            ]
        )
    return section(
        "reports",
        "Reports, dates and processor",
        "Everything here comes from these reports, which are cited by number. Keep them with the pack.",
        _facts(*(("Machine", [machine, " ", cited(numbers)]) for machine, numbers in machines.items())),
        table("reports", ["", "Kind", "Report and its SHA-256", "Date"], rows),
        [tag("h3", "The hashes agree"), _claim_list(pack.agreements)] if pack.agreements else None,
    )


def _claims(pack: Evidence) -> Content:
    parts = [
        ("proved", "What is proved", "True of every run, as far as the assumptions below hold.", pack.proved),
        ("measured", "What is measured", "Seen in the runs that were made, and not claimed of others.", pack.measured),
        ("assumed", "What is assumed", "Neither proved nor measured in full.", pack.assumed),
        ("limits", "Limits", "What is not covered, and what the reports themselves remark.", pack.limits),
    ]
    return [
        section(name, heading, introduction, _claim_list(claims) if claims else tag("p", "Nothing, in these reports."))
        for name, heading, introduction, claims in parts
    ]


def _claim_list(claims: Sequence[Claim]) -> Element:
    """What holds for the whole pack comes first, and then the claims about the same files stand together."""
    groups: defaultdict[tuple[str, ...], list[Claim]] = defaultdict(list)
    for claim in claims:
        groups[tuple(sorted(claim.about))].append(claim)
    return tag(
        "div.claims",
        (
            [tag("h4", ", ".join(about)) if about else None, tag("ul", map(_claim, groups[about]))]
            for about in sorted(groups, key=lambda about: (bool(about), -len(about), about))
        ),
    )


def _claim(claim: Claim) -> Element:
    return tag("li", with_code(claim.text), " ", cited(claim.reports))


def _every_secret(pack: Evidence) -> Element | None:
    if not pack.secrets:
        return None
    rows = (
        [tag("th", tag("code", row.name), scope="row"), _details(row.before, False), _details(row.after, True)]
        for row in pack.secrets
    )
    return section(
        "secrets",
        "Every secret and every find",
        "Freed heap is memory that was given back to the allocator, and dead stack is what a function left "
        "when it returned. Live memory is still in use. A piece has 8 bytes or more, or is a third of its key. "
        "The pack holds no secret.",
        table("comparison", ["Secret", "Before hardening", "After hardening"], rows),
    )


def _details(counts: SecretTally | None, with_remedy: bool) -> Element:
    if counts is None or not counts.copies:
        return _count_cell(counts, "plain")
    lines = [tag("b", f"{counts.found:,} of {counts.sought:,} found")]
    for copies in counts.copies:
        amounts = [f"{copies.whole:,} whole"] if copies.whole else []
        amounts += [counted(copies.count - copies.whole, "piece")] if copies.count > copies.whole else []
        origins = {"allocated by": copies.allocated_by, "freed by": copies.freed_by}
        known = [tag("div.faint", f"{verb} {names}") for verb, names in origins.items() if names]
        lines.append(tag("div", f"{listed(amounts)} in {copies.place}, {copies.form}", known))
    remedies = dict.fromkeys(copies.remedy for copies in counts.copies) if with_remedy else ()
    return tag("td.plain", lines, (tag("p.faint", with_code(remedy)) for remedy in remedies))
