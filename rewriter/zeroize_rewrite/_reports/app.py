"""app.json: what a folder was made from, what it holds, and what it leaves open."""

from pathlib import Path
from typing import ClassVar, Literal

import msgspec

from .envelope import Envelope, read_report
from .model import RealCode

RECORD = "app.json"


class LibraryCopy(msgspec.Struct, frozen=True, kw_only=True):
    stock: str
    stock_sha256: str
    reason: str  # completes "it has ..."
    # These three are relative to the folder. `kept` is the stock file as it was.
    copy: str
    kept: str
    report: str
    copy_sha256: str
    is_program: bool = False
    real_code: RealCode | None = None
    # `copy` with its calls to its own exports made direct, for a process in which nothing can interpose
    direct: str | None = None
    direct_sha256: str | None = None

    @property
    def forms(self) -> dict[str, str | None]:
        """The hash of each file that a process may run in place of the stock one."""
        return {self.copy: self.copy_sha256} | ({self.direct: self.direct_sha256} if self.direct else {})


class AppRecord(Envelope, frozen=True, kw_only=True):
    format: Literal["zeroize-rewrite/app"] = "zeroize-rewrite/app"
    files: list[str]
    library_path: str  # the LD_LIBRARY_PATH with which their libraries were found
    copies: list[LibraryCopy]
    left_stock: list[str]  # libraries with crypto that were dropped or refused
    gaps: list[str]
    notes: list[str]
    limits: tuple[str, ...] = ()  # what the verdict names where there is no gap
    # Those without which `run` does not start. The first folders did not list theirs.
    modules: tuple[str, ...] = ("loader/x86_64/zeroize-wipe.so", "loader/x86_64/zeroize-copies.so")

    _INDENT: ClassVar[int | None] = 2  # people read this file


def read_record(folder: Path) -> AppRecord:
    record, _ = read_report(folder / RECORD, [AppRecord], "give a folder that `zeroize-rewrite app` wrote")
    return record
