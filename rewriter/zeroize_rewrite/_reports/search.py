"""The result of a search: one document, from which the JSON, the page and the summary are all made."""

from typing import Literal

import msgspec

from .envelope import Envelope
from .model import Circumstances

# "incomplete": nothing was found, but something was not searched, or the command failed.
SearchVerdict = Literal["found", "incomplete", "nothing found"]
PlaceKind = Literal[
    "register",
    "live stack",
    "dead stack",
    "stack",  # of a thread that was running on another stack, so that live and dead cannot be told apart
    "arguments",
    "live heap",
    "freed heap",
    "heap",  # of an allocator whose records cannot be read
    "file data",
    "mapped file",
    "shared memory",
    "anonymous memory",
    "dump",  # a plain file of bytes, which does not tell what they were used for
]
KeyState = Literal["in use", "released"]
Moment = Literal["running", "exit", "core"]


class SoughtSecret(msgspec.Struct, frozen=True):
    """One value that was searched for. The value itself is in no report."""

    name: str
    size: int
    finds: int
    fingerprint: str | None = None  # of a key that was learned, or found by its structure
    state: KeyState | None = None  # of a learned key, when its process was searched
    held: int = 0  # copies of a key in use that lie in live memory, and so are no finds


class Caller(msgspec.Struct, frozen=True):
    """One frame of a call stack."""

    function: str | None  # None where the file has no symbol for it
    file: str | None
    address: int  # of the return, as a virtual address of the file; in the process if there is no file


class BlockOrigin(msgspec.Struct, frozen=True):
    """Who handled a heap block. A stack starts with the allocator's caller, and is empty if it is not known."""

    allocated_by: list[Caller]
    freed_by: list[Caller] | None  # None while the block is in use


class SecretFind(msgspec.Struct, frozen=True, kw_only=True):
    """One copy of a secret, or of a piece of it."""

    secret: str  # its name
    form: str
    size: int  # bytes of the secret, or of what was derived from it, that this copy gives away
    whole: bool
    pid: int
    place: PlaceKind
    where: str  # the place in words
    address: int | None = None  # None in a register; in a raw dump, the offset
    thread: int | None = None  # whose stack or register; None also for the stack of an ended thread
    register: str | None = None
    file: str | None = None
    origin: BlockOrigin | None = None
    frames: list[Caller] = []  # on a stack: the function whose frame lies or lay there, and then its callers
    chance: str | None = None  # for a piece so short that it may be there by chance: how likely that is
    remedy: str


class SearchedProcess(msgspec.Struct, frozen=True):
    pid: int
    program: str  # without its arguments, which may hold a PIN or a key
    moment: Moment
    threads: int
    bytes_searched: int


class LoadedFile(msgspec.Struct, frozen=True):
    """A file whose code was mapped. Its content is not known for a core, or if it could not be read."""

    path: str
    sha256: str | None
    hardened: bool | None
    pids: list[int]


class Unsearched(msgspec.Struct, frozen=True):
    """Memory or registers that may hold a secret and could not be read."""

    pid: int
    reason: str
    address: int | None = None
    size: int | None = None


class Search(Envelope, frozen=True, kw_only=True):
    format: Literal["zeroize-rewrite/search"] = "zeroize-rewrite/search"
    source: Literal["process", "core", "command"]
    target: str  # the program, or the core file
    exit_status: int | None  # of a command that ended by itself; negative for a signal
    verdict: SearchVerdict
    secrets: list[SoughtSecret]
    processes: list[SearchedProcess]
    finds: list[SecretFind]
    unsearched: list[Unsearched]
    notes: list[str]
    files: list[LoadedFile] = msgspec.field(default_factory=list)
    circumstances: Circumstances | None = None  # for a core, those of the search and not of the process
    unknown_keys: bool = False  # keys were looked for by their structure too
