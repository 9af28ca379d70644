"""The result of a rewrite: one document, from which the JSON, the page and the summary are all made."""

from typing import Literal

import msgspec

from zeroize_rewrite._contract import Grade as Grade

from .envelope import Envelope

# How it is entered: by its exported name, through a pointer, or only by direct calls from the rest of its file.
EntryKind = Literal["export", "table", "call"]
AllowanceKind = Literal[
    "simple", "C library", "dependency", "unknown", "callback", "lazy binding", "policy", "signal", "own code"
]


class File(msgspec.Struct, frozen=True):
    path: str
    sha256: str
    size: int


class Circumstances(msgspec.Struct, frozen=True, kw_only=True):
    """Of the machine on which the command ran."""

    date: str  # in UTC, as in 2026-01-31T09:30:00Z
    processor: str
    features: list[str]  # by their names in /proc/cpuinfo
    system: str


class Frame(msgspec.Struct, frozen=True):
    function: str
    size: int


class Entry(msgspec.Struct, frozen=True):
    """One entry point. Depths are bytes below the caller's rsp before its call."""

    name: str
    aliases: list[str]
    kind: EntryKind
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
    isolated: bool = False
    not_isolated: str | None = None
    protects_heap: bool = False
    wipes_heap: bool = False
    hands_over: str | None = None
    extra_stack: int | None = None
    rests_on: str | None = None  # the allowances of an "assumed" one, in plain words
    second_bound: int | None = None  # over the paths that angr could follow
    unfollowed: str | None = None  # one place where it could not


class Allowance(msgspec.Struct, frozen=True):
    name: str
    size: int
    source: str
    kind: AllowanceKind | None = None
    may_be_passed: bool = False  # with some arguments it is known to take more than a small stack allows for


class PointerImport(msgspec.Struct, frozen=True):
    """An import that a call through a pointer can reach."""

    name: str
    library: str | None  # the dependency that defines it; None for the C library, or if none was found
    size: int  # its allowance
    wiped: int  # the least that such a call wipes


class DeepDependency(msgspec.Struct, frozen=True):
    """A dependency that may leave bytes where this file does not wipe. That is a gap unless it is `settled`."""

    name: str  # by which the file needs it
    sha256: list[str]  # of each file that may be loaded under that name, and could be analysed
    functions: list[str]  # the imports that may leave them
    reason: str
    settled: Literal["hardened too", "dropped"] | None = None  # by the same command


class Remark(msgspec.Struct, frozen=True, order=True):
    """A place in the stock library's code."""

    address: int
    function: str
    what: str


class CrossCheck(msgspec.Struct, frozen=True, kw_only=True):
    """How the analysis compares with angr's call graph, for the functions that wrapped entry points reach."""

    not_run: str | None = None
    engine: str | None = None
    functions: int = 0
    calls: int = 0
    confirmed_calls: int = 0  # those whose one target angr found too
    stepped_over: int = 0  # instructions in the file that angr was given as nops
    adopted: list[Remark] = []
    settled: list[Remark] = []
    unfollowed: list[Remark] = []


class RealCode(msgspec.Struct, frozen=True, kw_only=True):
    """The run of stock against hardened code in a rewrite. The numbers count entry points."""

    inferred: int = 0  # of which no declaration gives both arguments and results
    tried: int = 0  # within the budget
    returned: int = 0  # a call came to its return in both files, with the same outcome
    corrected: list[str] = []  # each difference for which an entry point was wrapped in the safe way instead
    not_run: str | None = None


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
    protection_keys: str
    wipe_heap: bool
    profile: str | None
    policies: list[str]
    headers: list[str]
    extra_stack: int | None = None
    cross_check: bool = False
    signal_handlers: str = "any"
    isolate_heap: bool = False
    distrust_hints: bool = False
    wipe_allocators: bool = False


class BoundaryFacts(msgspec.Struct, frozen=True, kw_only=True):
    """Of a boundary that is a part of its file. The numbers count functions."""

    found_by: list[str]
    functions: int
    analysed: int  # those and all that they call
    in_file: int
    every_function: bool
    left_out: dict[str, str]  # functions that hold signs of crypto or call it, and why each does not wipe


class WipedAllocator(msgspec.Struct, frozen=True):
    """An allocator inside the file, or a pool that a policy names."""

    name: str
    functions: list[str]  # those that now wipe what they release
    gaps: list[str]  # each way to release a block that does not


class Report(Envelope, frozen=True, kw_only=True):
    format: Literal["zeroize-rewrite/rewrite"] = "zeroize-rewrite/rewrite"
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
    pointer_imports: list[PointerImport] = msgspec.field(default_factory=list)
    cross_check: CrossCheck | None = None
    usual_extra_stack: int | None = None
    boundary: BoundaryFacts | None = None  # None where it is the whole of a library
    real_code: RealCode | None = None
    allocators: list[WipedAllocator] = msgspec.field(default_factory=list)
    deep_dependencies: list[DeepDependency] = msgspec.field(default_factory=list)
    group: list[str] = msgspec.field(default_factory=list)  # the libraries, this one too, that share one wipe
    direct_output: File | None = None  # from `app`: `output`, with its calls to its own exports made direct
    limits: list[str] = msgspec.field(default_factory=list)  # for the verdict, beyond those that other fields show
    left_to_run: list[str] = msgspec.field(default_factory=list)  # what stays unless the process is under `run`

    def entry(self, name: str) -> Entry:
        for entry in self.entries:
            if name == entry.name or name in entry.aliases:
                return entry
        raise KeyError(name)


class Body(msgspec.Struct, frozen=True, kw_only=True):
    """The real code of one wrapped entry point, run in both libraries."""

    name: str
    kind: EntryKind
    given: bool  # its calls come from a profile or policy
    calls: int = 0  # that ran to their return and kept the contract
    depth: int | None = None  # the most stack that one of them used
    stock_left_residue: bool = False
    not_checked: str | None = None  # why a call did not; completes "it ..."


class Dependence(msgspec.Struct, frozen=True, order=True):
    """A place in the vendor's code that depends on a secret."""

    address: int
    kind: Literal["branch", "address", "import"]
    place: str
    instruction: str  # or the name of the import


class Timing(msgspec.Struct, frozen=True, kw_only=True):
    """The branches and addresses of one entry point under different secrets."""

    name: str
    secrets_declared: bool  # otherwise every buffer counted as one
    calls: int = 0  # that were compared under every secret
    not_checked: str | None = None
    dependences: list[Dependence] = []
    wipe_follows: bool = False  # the stack used depends on the secret, and so the wipe does


class Proof(msgspec.Struct, frozen=True, kw_only=True):
    """How many stretches of added code are proved and how many are not, by their kind in words."""

    shapes: int
    proved: dict[str, int]
    not_proved: dict[str, int]


class Verification(Envelope, frozen=True, kw_only=True):
    """There is one only if every check passed."""

    format: Literal["zeroize-rewrite/verify"] = "zeroize-rewrite/verify"
    stock: File
    hardened: File
    stock_package: str | None  # its name and version, where the system's package manager knows the stock file
    circumstances: Circumstances
    trampolines: int
    runs: int  # around stand-in bodies
    bodies: list[Body]
    timings: list[Timing] | None  # None unless asked for
    notes: list[str]
    proof: Proof | None = None  # None for an outdated copy

    def body(self, name: str) -> Body:
        return {body.name: body for body in self.bodies}[name]

    def timing(self, name: str) -> Timing:
        return {timing.name: timing for timing in self.timings or ()}[name]
