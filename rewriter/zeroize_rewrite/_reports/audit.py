"""The result of an audit: one document, from which the JSON, the page and the summary are all made."""

from typing import Literal

import msgspec

from .envelope import Envelope
from .model import Circumstances, File

# "incomplete": nothing was seen, but some call could not be observed in full.
Verdict = Literal["residue", "incomplete", "clean", "not called"]


class Span(msgspec.Struct, frozen=True):
    """The stack from `start` to `end` bytes below the caller's rsp."""

    start: int
    end: int


class Sighting(msgspec.Struct, frozen=True):
    """Where a secret was left. The secret itself is in no report."""

    secret: int  # 1 for the first --secret
    words: int  # how many of its 4-byte words one call left, at most
    of_words: int
    whole: bool  # all of it, in one piece, on the stack
    depth: int | None  # of the deepest piece on the stack
    registers: list[str]


class AuditEntry(msgspec.Struct, frozen=True):
    """One entry point, over all its calls. Depths are bytes below the caller's rsp before its call."""

    name: str
    aliases: list[str]
    kind: Literal["export", "table"]
    address: int
    wrapped: bool  # it has a trampoline
    verdict: Verdict
    calls: int  # from outside the library
    dirty_calls: int
    unobserved: dict[str, int]  # reason -> calls that could not be observed in full
    depth: int  # of the deepest byte that changed, the wipe's own stores included
    bound: int | None  # the static bound, or what the trampoline wipes; None where the depth is tracked or open
    stack_bytes: int  # the most that one call left, neither zero nor as before
    residue: list[Span]  # where any call left some, coarsely
    registers: list[str]  # left by any call, and known to hold no result
    possible_results: list[str]  # changed, and may hold a result; not judged
    secrets: list[Sighting]
    nested_calls: int = 0  # made by a callback during another call, and judged as part of that one
    unlisted: bool = False  # it was entered at an address that no list of entry points gave out


class Audit(Envelope, frozen=True, kw_only=True):
    format: Literal["zeroize-rewrite/audit"] = "zeroize-rewrite/audit"
    library: File
    hardened: bool
    program: str  # without its arguments, which may hold a PIN or a key
    exit_status: int  # negative for a signal
    verdict: Verdict
    registers_seen: str  # the widest set that this processor has: SSE2, AVX or AVX-512
    window: int  # bytes watched below each call, where the stack has that many
    secrets: int  # how many were given
    notes: list[str]
    entries: list[AuditEntry]
    guarded: bool = False  # entries into the code were looked for at every address, not only at the listed ones
    circumstances: Circumstances | None = None

    def entry(self, name: str) -> AuditEntry:
        for entry in self.entries:
            if name == entry.name or name in entry.aliases:
                return entry
        raise KeyError(name)
