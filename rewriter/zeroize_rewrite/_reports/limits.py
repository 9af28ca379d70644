"""The ways in which a secret can stay although there is no gap. Every verdict names those that apply."""

from collections.abc import Sequence

from .model import Report
from .package import PackageReport
from .text import counted, listed

DEEP_C_LIBRARY = "the C library may go deeper than is wiped"
DEEP_POINTER = "a call through a pointer may go deeper than is wiped"
UNLINKED_IMPORT = "an import from a library that is not linked may go deeper than is wiped"
PRIVATE_UNWINDER = "an exception under a private unwinder leaves frames unwiped"
_MOST_IN_A_SENTENCE = 3


def limits_of(reports: Sequence[Report], is_under_run: bool = False) -> list[str]:
    """Each completes "but ...". The library that `run` preloads is in an image's heap wipe too."""
    entries = [entry for report in reports for entry in report.entries]
    applies = {
        "the wipe is weakened": any(report.weakened for report in reports),
        "some result registers are not cleared": any(entry.kept for entry in entries),
        "some calls hand over to code that is not wiped after": any(entry.hands_over for entry in entries),
        "code outside the boundary does not wipe": any(report.boundary and report.entries for report in reports),
        DEEP_C_LIBRARY: any(each.may_be_passed for report in reports for each in report.allowances),
        DEEP_POINTER: any(
            not each.library and each.size > each.wiped for report in reports for each in report.pointer_imports
        ),
    }
    applies |= {text: True for report in reports for text in report.limits}
    if left := [*dict.fromkeys(text for report in reports for text in report.left_to_run)]:
        applies[f"only `app` wipes {listed(left)}"] = not is_under_run
    return [text for text, does_apply in applies.items() if does_apply]


def limits_of_packages(reports: Sequence[PackageReport]) -> list[str]:
    found = []
    for report in reports:
        is_under_run = bool(report.images) and all(image.wipes_heap for image in report.images)
        found += [*limits_of([each.report for each in report.members if each.report], is_under_run), *report.limits]
    return [*dict.fromkeys(found)]


def with_limits(verdict: str, limits: Sequence[str]) -> str:
    """A sentence with the first few. `further_limits` gives the lines that must follow it."""
    if not limits:
        return f"{verdict}."
    *first, last = limits[:_MOST_IN_A_SENTENCE]
    named = f"{', '.join(first)}, and {last}" if first else last
    if rest := len(limits[_MOST_IN_A_SENTENCE:]):
        named += f"; see {counted(rest, 'more limit')} below"
    return f"{verdict}, but {named}."


def further_limits(limits: Sequence[str]) -> list[str]:
    return [f"limit: {text}" for text in limits[_MOST_IN_A_SENTENCE:]]


def limits_line(limits: Sequence[str]) -> list[str]:
    """For a verdict whose first line has no room for them."""
    return [f"limits: {'; '.join(limits)}"] if limits else []
