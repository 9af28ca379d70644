"""What every report starts with, and the one way to write a report as JSON and to read it back."""

import json
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import ClassVar, Literal, TypeVar

import msgspec

from zeroize_rewrite._errors import InputError

_LONGEST_REPORT = 512 << 20  # libcrypto's has 8 MB, and an image's holds one for each of its files
_PAGE_DATA = re.compile(r'<script type="application/json" id="report">(.*?)</script>', re.DOTALL)


class Envelope(msgspec.Struct, frozen=True, kw_only=True):
    # Each kind of report narrows `format` to its own name, with that name as the default.
    format: str
    version: Literal[1] = 1
    tool_version: str

    _INDENT: ClassVar[int | None] = None

    def to_json(self) -> bytes:
        """The result is ASCII, since a terminal obeys some characters that JSON lets pass, such as U+009B."""
        # Unlike msgspec's encoder, Python's also takes a path that is not UTF-8.
        separators = (",", ": " if self._INDENT else ":")
        return json.dumps(msgspec.to_builtins(self), indent=self._INDENT, separators=separators).encode() + b"\n"


_Report = TypeVar("_Report", bound=Envelope)


def tool_version() -> str:
    return version("zeroize-rewrite")


def read_report(path: Path, kinds: Sequence[type[_Report]], advice: str) -> tuple[_Report, bytes]:
    """Reads a report of one of these kinds from its JSON or its page, and also gives the bytes of the file.

    No message quotes the content, in case a key was given by mistake. `advice` says what to give instead.
    """
    content = _read(path, advice)
    try:
        text = content.decode("utf-8-sig")
        page = _PAGE_DATA.search(text) if text.lstrip().startswith("<") else None
        fields = json.loads(page[1] if page else text)
    except UnicodeError:
        raise InputError(f"{path}: it is not a report, or was not saved as UTF-8; {advice}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: it is not a report, or is cut short; {advice}") from None
    named = fields.get("format") if isinstance(fields, dict) else None
    kind = next((kind for kind in kinds if named == msgspec.structs.fields(kind)[0].default), None)
    if kind is None:
        raise InputError(f"{path}: it is not a report of zeroize-rewrite that this command reads; {advice}")
    if isinstance(fields.get("version"), int) and fields["version"] > 1:
        raise InputError(f"{path}: it has version {fields['version']} of its format; install a newer zeroize-rewrite")
    try:
        return msgspec.convert(fields, kind), content
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{path}: this report is damaged ({error}); make it again") from None


def _read(path: Path, advice: str) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the content is measured too.
            if path.stat().st_size <= _LONGEST_REPORT:
                content = file.read(_LONGEST_REPORT + 1)
                if len(content) <= _LONGEST_REPORT:
                    return content
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; {advice}") from None
    raise InputError(f"{path}: it is longer than the limit of {_LONGEST_REPORT >> 20} MiB")
