"""What hardening packages prints: the verdict first, and one screen however much they hold."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from zeroize_rewrite._console.shorten import some_lines
from zeroize_rewrite._console.summary import failures, real_code
from zeroize_rewrite._reports.limits import further_limits, limits_line, limits_of_packages, with_limits
from zeroize_rewrite._reports.package import Member, PackageReport
from zeroize_rewrite._reports.text import clipped, counted, some

_MEMBERS_SHOWN, _GAPS_SHOWN, _NOTES_SHOWN, _FILES_SHOWN = 5, 3, 2, 2
_LONGEST_PATH, _LONGEST_REASON, _LONGEST_TEXT = 60, 50, 230
_LEFT = {"already hardened": "already hardened", "dropped": "dropped", "foreign": "for other processors or systems"}
_INSTALL = {
    "rpm": "rpm --reinstall",
    "wheel": "pip install --force-reinstall --no-deps",
    "npm": "npm install",
    "deb": "dpkg --install",
}


def package_failures(reports: Sequence[PackageReport], strict: bool) -> list[str]:
    """Gives each reason for exit code 1."""
    gaps = sum(len(report.gaps) for report in reports)
    reasons = [counted(gaps, "gap")] if gaps else []
    if strict:
        members = _members(reports)
        found = failures([member.report for member in members if member.report], strict)
        reasons += [reason for reason in found if reason.endswith("(--strict)")]
        if not any(member.outcome in ("hardened", "already hardened") for member in members):
            reasons.append("nothing hardened (--strict)")
    return reasons


def package_summary(reports: Sequence[PackageReport], strict: bool) -> Iterator[str]:
    def texts(label: str, of: Sequence[Sequence[str]]) -> list[str]:
        names = [f" in {_name(report)}" if len(reports) > 1 else "" for report in reports]
        return [
            clipped(f"{label}{name}: {text}", _LONGEST_TEXT)
            for name, own in zip(names, of, strict=True)
            for text in own
        ]

    limits = limits_of_packages(reports)
    if reasons := package_failures(reports, strict):
        yield f"{_start(reports)}, with {'; '.join(reasons)} (exit 1): a secret may still be left."
        yield from limits_line(limits)
    else:
        yield with_limits(_verdict(reports), limits)
        yield from further_limits(limits)
    yield from some_lines([_one_line(member) for member in _members(reports) if member.report], _MEMBERS_SHOWN)
    counts = Counter[str](member.outcome for member in _members(reports))
    if left := [f"{counts[outcome]:,} {words}" for outcome, words in _LEFT.items() if counts[outcome]]:
        yield f"files left as they are: {', '.join(left)}"
    yield from real_code([member.report.real_code for member in _members(reports) if member.report])
    yield from some_lines(texts("gap", [report.gaps for report in reports]), _GAPS_SHOWN)
    yield from some_lines(texts("note", [report.notes for report in reports]), _NOTES_SHOWN)
    if renewed := [name for report in reports for name in report.renewed]:
        yield f"renewed {_some_paths(renewed)}"
    if dropped := [name for report in reports for name in report.dropped_signatures]:
        yield f"no longer signed: removed {_some_paths(dropped)}"
    if images := [image for report in reports for image in report.images if image.layer]:
        wipe = (
            "; it wipes freed memory in each dynamically linked program"
            if all(image.wipes_heap for image in images)
            else ""
        )
        yield f"added one layer to {counted(len(images), 'image')}{wipe}"
    yield from _closing(reports)


def _subject(reports: Sequence[PackageReport]) -> str:
    return _name(reports[0]) if len(reports) == 1 else f"{len(reports)} packages"


def _start(reports: Sequence[PackageReport]) -> str:
    what = _subject(reports)
    if len(reports) > 1 or reports[0].kind != "file":
        what = f"{counted(sum(member.report is not None for member in _members(reports)), 'file')} in {what}"
    return f"Hardened {what}" if reports[0].written else f"Dry run of {what}"


def _verdict(reports: Sequence[PackageReport]) -> str:
    members, examined = _members(reports), sum(report.examined for report in reports)
    hardened = [member.report for member in members if member.report]
    start, nothing = _start(reports), f"Nothing to harden in {_subject(reports)}"
    if not hardened:
        if any(image.layer for report in reports for image in report.images):
            return f"{start}: only the heap wipe is added"
        if any(member.outcome != "foreign" for member in members):
            return f"{nothing}: each file with crypto is already hardened, or was dropped"
        if not examined:
            return f"{nothing}: it holds no native program or library"
        return f"{nothing}: no crypto was found in its {counted(examined, 'native file')}; see --add"
    entries = [entry for report in hardened for entry in report.entries]
    if dropped := sum(member.outcome == "dropped" for member in members):
        start += f", and dropped {dropped:,}"
    verdict = f"{start}: every entry point {'of those hardened ' if dropped else ''}is covered"
    waived = sum(entry.grade == "waived" for entry in entries)
    return f"{verdict} except {waived:,} waived" if waived else verdict


def _one_line(member: Member) -> str:
    assert member.report
    wiped = sum(entry.trampoline is not None for entry in member.report.entries)
    reason = textwrap.shorten((member.reason or "").partition(";")[0], _LONGEST_REASON, placeholder=" ...")
    return f"  {clipped(member.path, _LONGEST_PATH)}: {counted(wiped, 'entry point')} wiped; it has {reason}"


def _closing(reports: Sequence[PackageReport]) -> Iterator[str]:
    first, outputs = reports[0], _some_paths([report.output.path for report in reports])
    is_changed = any(member.report for member in _members(reports)) or any(
        image.layer for report in reports for image in report.images
    )
    if not first.written:
        yield f"dry run: did not write {outputs}"
    elif not is_changed:
        yield f"nothing in {outputs} is replaced" if first.in_place else f"wrote {outputs}, unchanged"
    elif first.in_place:
        yield f"replaced in {outputs}; restart what uses it, and ask `zeroize-rewrite status` after each update"
        yield f"undo it with: zeroize-rewrite restore {_typed(first.output.path)}{' ...' if reports[1:] else ''}"
    else:
        yield f"wrote {outputs}"
        if len(reports) == 1 and first.kind in _INSTALL:
            yield f"install it with: {_INSTALL[first.kind]} {_typed(first.output.path)}"
    if is_changed and not any(report.images for report in reports):
        yield "to wipe freed memory too, start the program through `zeroize-rewrite app`"


def _typed(path: str) -> str:
    """npm takes a bare a/b for a repository."""
    return shlex.quote(path if path.startswith(("/", ".")) else f"./{path}")


def _some_paths(paths: Sequence[str]) -> str:
    return some([clipped(path, 2 * _LONGEST_PATH) for path in paths], _FILES_SHOWN)


def _members(reports: Sequence[PackageReport]) -> list[Member]:
    return [member for report in reports for member in report.members]


def _name(report: PackageReport) -> str:
    if report.package_version is None or report.kind == "image":
        return clipped(Path(report.input.path).name or report.package_name, _LONGEST_PATH)
    return clipped(f"{report.package_name} {report.package_version}", _LONGEST_PATH)
