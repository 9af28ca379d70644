"""A report as the bytes of a file, in the form that the file's name asks for."""

import json
import re
from pathlib import Path

import msgspec

from zeroize_rewrite._errors import InputError

from .page import page


def check_report_name(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise InputError(f"{path}: a report's name must end in .json or .html")


def render(report: msgspec.Struct, path: Path) -> bytes:
    """`report` is the document of a rewrite, a verification, an audit or a search."""
    check_report_name(path)
    # All ASCII: a terminal obeys some characters that JSON lets pass, such as U+009B.
    document = re.sub(r"[^ -~]+", lambda run: json.dumps(run[0])[1:-1], msgspec.json.encode(report).decode())
    return (page(document) if path.suffix.lower() == ".html" else document + "\n").encode()
