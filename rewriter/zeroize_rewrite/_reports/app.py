"""app.json: what a folder was made from, what it holds, and what it leaves open."""

import json
from pathlib import Path
from typing import Literal

import msgspec

from zeroize_rewrite._errors import InputError

from .model import RealCode

RECORD = "app.json"
_FORMAT, _VERSION = "zeroize-rewrite/app", 1


class LibraryCopy(msgspec.Struct, frozen=True, kw_only=True):
    stock: str
    stock_sha256: str
    reason: str  # completes "it has ..."
    # These three are relative to the folder. `kept` is the stock file as it was.
    copy: str
    kept: str
    report: str
    copy_sha256: str
    is_program: bool = False  # `run` starts it; the loader finds the others
    real_code: RealCode | None = None


class AppRecord(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["zeroize-rewrite/app"] = "zeroize-rewrite/app"
    version: Literal[1] = 1
    tool_version: str
    files: list[str]
    library_path: str  # the LD_LIBRARY_PATH with which their libraries were found
    copies: list[LibraryCopy]
    left_stock: list[str]  # libraries with crypto that were dropped or refused
    gaps: list[str]
    notes: list[str]

    def to_json(self) -> bytes:
        # Python's own encoder, since a path need not be UTF-8.
        return json.dumps(msgspec.to_builtins(self), indent=2).encode() + b"\n"


def read_record(folder: Path) -> AppRecord:
    path = folder / RECORD
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise ValueError("it is another program's file")
        if isinstance(document.get("version"), int) and document["version"] > _VERSION:
            raise InputError(f"{path}: it has format {document['version']}; install a newer zeroize-rewrite")
        return msgspec.convert(document, AppRecord)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give a folder that `zeroize-rewrite app` wrote") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: it cannot be read ({error}); run `zeroize-rewrite app` into a new folder") from None
