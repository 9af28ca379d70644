"""The ways in which a secret can stay although there is no gap. Every verdict names those that apply."""

from collections.abc import Sequence

from .model import Report
from .text import listed

DEEP_POINTER = "a call through a pointer may go deeper than is wiped"


def limits_of(reports: Sequence[Report]) -> list[str]:
    """Each completes "but ..."."""
    entries = [entry for report in reports for entry in report.entries]
    applies = {
        "the wipe is weakened": any(report.weakened for report in reports),
        "some result registers are not cleared": any(entry.kept for entry in entries),
        "some calls hand over to code that is not wiped after": any(entry.hands_over for entry in entries),
        "code outside the boundary does not wipe": any(report.boundary and report.entries for report in reports),
        "the C library may go deeper than is wiped": any(
            each.may_be_passed for report in reports for each in report.allowances
        ),
        DEEP_POINTER: any(
            not each.library and each.size > each.wiped for report in reports for each in report.pointer_imports
        ),
    }
    applies |= {text: True for report in reports for text in report.limits}
    return [text for text, does_apply in applies.items() if does_apply]


def with_limits(verdict: str, limits: Sequence[str]) -> str:
    return f"{verdict}, but {listed(limits)}." if limits else f"{verdict}."
