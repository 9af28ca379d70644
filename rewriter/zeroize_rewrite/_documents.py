"""A report as the bytes of a file, in the form that the file's name asks for."""

from pathlib import Path

import msgspec

from zeroize_rewrite._errors import InputError


def check_report_name(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise InputError(f"{path}: a report's name must end in .json or .html")


def render(report: msgspec.Struct, path: Path) -> bytes:
    """`report` is the document of a rewrite or of an audit."""
    check_report_name(path)
    if path.suffix.lower() == ".html":
        raise InputError(f"{path}: this version writes only .json reports")
    return msgspec.json.encode(report) + b"\n"
