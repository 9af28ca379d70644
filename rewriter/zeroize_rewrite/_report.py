"""The result of a rewrite: one document, from which the JSON, the page and the summary are all made."""

from typing import Literal

import msgspec

Grade = Literal["bounded", "tracked", "assumed", "untouched", "waived", "uncovered"]


class File(msgspec.Struct, frozen=True):
    path: str
    sha256: str
    size: int


class Frame(msgspec.Struct, frozen=True):
    function: str
    size: int


class Entry(msgspec.Struct, frozen=True):
    """One entry point. Depths are bytes below the caller's rsp before its call."""

    name: str
    aliases: list[str]
    kind: Literal["export", "table"]
    address: int
    trampoline: int | None
    grade: Grade
    reason: str
    remedy: str | None
    tracked: bool
    bound: int | None
    path: list[Frame]
    reserve: int | None
    stack_arguments: int | None
    results_from: str | None
    kept: list[str]
    allowances: dict[str, int]


class Allowance(msgspec.Struct, frozen=True):
    name: str
    size: int
    source: str


class Change(msgspec.Struct, frozen=True):
    """A range of addresses in the output."""

    address: int
    size: int
    purpose: str


class Choices(msgspec.Struct, frozen=True):
    signals: str
    strategy: str
    step: int
    clear: list[str]
    attacker: str
    isolate: bool
    wipe_heap: bool
    profile: str | None
    policies: list[str]
    headers: list[str]


class Report(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["zeroize-rewrite/rewrite"] = "zeroize-rewrite/rewrite"
    version: Literal[1] = 1
    tool_version: str
    input: File
    output: File
    written: bool
    settings: Choices
    weakened: list[str]
    notes: list[str]
    assumptions: list[str]
    dependencies: dict[str, str]
    allowances: list[Allowance]
    extra_stack: int
    verified_runs: int
    entries: list[Entry]
    changes: list[Change]

    def entry(self, name: str) -> Entry:
        for entry in self.entries:
            if name == entry.name or name in entry.aliases:
                return entry
        raise KeyError(name)

    def to_json(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


class Verification(msgspec.Struct, frozen=True, kw_only=True):
    trampolines: int
    runs: int
