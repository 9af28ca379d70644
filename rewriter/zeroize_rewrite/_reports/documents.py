"""A report as the bytes of a file, in the form that the file's name asks for."""

from pathlib import Path

from zeroize_rewrite._errors import InputError

from .envelope import Envelope
from .page import report_page


def check_report_name(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise InputError(f"{path}: a report's name must end in .json or .html")


def render(report: Envelope, path: Path) -> bytes:
    check_report_name(path)
    return report_page(report).encode() if path.suffix.lower() == ".html" else report.to_json()
