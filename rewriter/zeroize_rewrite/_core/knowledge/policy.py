"""Policies: the user's word, or a profile's, about a library. The format is described in docs/policy.md."""

import difflib
import fnmatch
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta
from zeroize_patches.x86_64.abi import ANYTHING, ARGUMENTS, PAGE, SCALAR, VOID, Results

from zeroize_rewrite._errors import InputError

VERSION = 1
MAX_FILE_BYTES = 4 << 20
MAX_DEPTH = 8 << 20  # the whole of a default Linux stack
MAX_STACK_ARGUMENTS = 64 << 10
MAX_BUFFER = 16 << 20
MAX_ARGUMENTS = 127  # what C promises

RETURNS: Mapping[str, Results] = {
    "void": VOID,
    "bool": Results(rax=1),
    "char": Results(rax=1, signed=True),
    "unsigned char": Results(rax=1),
    "short": Results(rax=2, signed=True),
    "unsigned short": Results(rax=2),
    "int": Results(rax=4),
    "long": SCALAR,
    "pointer": SCALAR,
    "scalar": SCALAR,
    "scalar or double": Results(rax=8, xmm0=8),
    "pair": Results(rax=8, rdx=8),
    "float": Results(xmm0=4),
    "double": Results(xmm0=8),
    "double pair": Results(xmm0=8, xmm1=8),
    "long double": Results(x87=1),
    "vector": Results(xmm0=64),
    "struct": Results(rax=8, rdx=8, xmm0=8, xmm1=8),
    "unknown": ANYTHING,
}

_Name = Annotated[str, Meta(min_length=1, max_length=4096)]
_Names = Annotated[tuple[_Name, ...], Meta(min_length=1)]
_Depth = Annotated[int, Meta(ge=0, le=MAX_DEPTH)]
_Length = Annotated[int, Meta(ge=1, le=MAX_BUFFER)]
_Position = Annotated[int, Meta(ge=1, le=MAX_ARGUMENTS)]
_InRegister = Annotated[int, Meta(ge=1, le=len(ARGUMENTS))]
_Word = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


class StrictTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A TOML table that refuses keys it does not know."""


class SecretOutputRule(StrictTable, frozen=True):
    argument: _Position
    length: _Length | None = None
    length_argument: _Position | None = None

    def __post_init__(self) -> None:
        if (self.length is None) == (self.length_argument is None):
            raise ValueError("give either `length` or `length_argument`")
        if self.length_argument == self.argument:
            raise ValueError("an argument cannot be its own length")


class PointerRule(StrictTable, frozen=True):
    function: _Name
    targets: _Names

    def __post_init__(self) -> None:
        _check_addresses(self.targets)


class TableRule(StrictTable, frozen=True):
    """Names the functions behind a run of pointers, which is known by its length and by the word before it."""

    preceded_by: Annotated[tuple[Annotated[str, Meta(pattern="^([0-9a-f]{2}){1,8}$")], ...], Meta(min_length=1)]
    functions: _Names


class BufferArgument(StrictTable, frozen=True):
    size: _Length
    secret: bool = False


class CallRule(StrictTable, frozen=True):
    function: _Name
    setup: tuple[_Name, ...] = ()
    arguments: Annotated[tuple[_Word | BufferArgument, ...], Meta(max_length=MAX_ARGUMENTS)] = ()


class ReleaseRule(StrictTable, frozen=True):
    """Names the functions by which a pool takes a block back, and says how large that block is."""

    # The upper half of an int's register is undefined, and no pool has blocks of 4 GiB.
    USUAL_SIZE_BITS: ClassVar[int] = 32

    function: _Name | _Names
    argument: _InRegister = 1
    size: _Length | None = None
    size_argument: _InRegister | None = None
    size_function: _Name | None = None
    size_function_arguments: Annotated[tuple[_InRegister, ...], Meta(max_length=len(ARGUMENTS))] = ()
    size_bits: Literal[8, 16, 32, 64] | None = None
    keep: Annotated[int, Meta(ge=0, le=MAX_BUFFER)] = 0

    def __post_init__(self) -> None:
        _check_addresses((*self.functions, self.size_function or ""))
        if [self.size, self.size_argument, self.size_function].count(None) != 2:
            raise ValueError("give exactly one of `size`, `size_argument` and `size_function`")
        if self.size_argument == self.argument:
            raise ValueError(f"argument {self.argument} cannot be both the block and its size; set `argument`")
        if self.size_function_arguments and self.size_function is None:
            raise ValueError("`size_function_arguments` needs a `size_function`")
        if self.size is not None and self.size_bits is not None:
            raise ValueError("`size_bits` is for a `size_argument` or a `size_function`, not for a constant `size`")
        if self.keep >= (self.size or 1 << (self.size_bits or self.USUAL_SIZE_BITS)):
            raise ValueError("`keep` leaves nothing of the block to wipe")

    @property
    def functions(self) -> tuple[str, ...]:
        return (self.function,) if isinstance(self.function, str) else self.function


class AllowanceRules(StrictTable, frozen=True):
    callback: _Depth | None = None
    signal_handler: _Depth | None = None
    unknown_import: _Depth | None = None
    imports: Mapping[_Name, _Depth] = {}


@dataclass(frozen=True)
class FunctionRule:
    """None means that the rule says nothing about that field."""

    match: tuple[str, ...] = ()
    results: Results | None = None
    stack_bytes: int | None = None
    variadic: bool | None = None
    structs_by_value: bool | None = None
    depth: int | None = None
    waive: str | None = None
    isolate: bool | None = None
    wipe_heap: bool | None = None
    secret_outputs: tuple[SecretOutputRule, ...] = ()
    most_stack_bytes: int | None = None
    readable_results: bool | None = None
    may_be_void: bool | None = field(default=None, compare=False)  # it goes with `results`


@dataclass(frozen=True)
class Policy:
    source: str
    functions: tuple[FunctionRule, ...] = ()
    pointers: tuple[PointerRule, ...] = ()
    allowances: AllowanceRules = field(default_factory=AllowanceRules)
    entries: tuple[str, ...] = ()
    calls: tuple[CallRule, ...] = ()
    tables: tuple[TableRule, ...] = ()
    releases: tuple[ReleaseRule, ...] = ()

    def rules_for(self, names: Sequence[str]) -> list[FunctionRule]:
        """The rules that match any of a function's names, in file order."""
        exact, globs = self._index
        found = {position for name in names for position in exact.get(name, ())}
        found.update(position for position, glob in globs if any(map(glob.match, names)))
        return [self.functions[position] for position in sorted(found)]

    @cached_property
    def _index(self) -> tuple[dict[str, list[int]], list[tuple[int, re.Pattern[str]]]]:
        exact: dict[str, list[int]] = {}
        globs = []
        for position, rule in enumerate(self.functions):
            for pattern in rule.match:
                exact.setdefault(pattern, []).append(position)
            if wild := [fnmatch.translate(pattern) for pattern in rule.match if re.search(r"[*?\[]", pattern)]:
                globs.append((position, re.compile("|".join(wild))))
        return exact, globs


class _FunctionTable(StrictTable, frozen=True):
    match: _Name | _Names
    returns: str | None = None
    stack_bytes: Annotated[int, Meta(ge=0, le=MAX_STACK_ARGUMENTS, multiple_of=8)] | None = None
    most_stack_bytes: Annotated[int, Meta(ge=0, le=PAGE, multiple_of=8)] | None = None
    variadic: bool | None = None
    structs_by_value: bool | None = None
    depth: _Depth | None = None
    waive: str | None = None
    isolate: bool | None = None
    wipe_heap: bool | None = None
    secret_outputs: tuple[SecretOutputRule, ...] = ()
    readable_results: bool | None = None

    def __post_init__(self) -> None:
        if self.returns is not None and self.returns not in RETURNS:
            raise ValueError(f"unknown `returns` value {self.returns!r}; {_choices(self.returns, RETURNS)}")
        if self.waive is not None and not self.waive.strip():
            raise ValueError("`waive` needs the reason as its value")
        if len({output.argument for output in self.secret_outputs}) < len(self.secret_outputs):
            raise ValueError("`secret_outputs` names one argument twice")

    def rule(self) -> FunctionRule:
        settings = msgspec.structs.asdict(self)
        settings["match"] = (self.match,) if isinstance(self.match, str) else self.match
        settings["may_be_void"] = None if self.returns is None else self.returns == "scalar"
        settings["results"] = RETURNS.get(settings.pop("returns"))
        return FunctionRule(**settings)


class _Document(StrictTable, frozen=True):
    version: int
    entries: tuple[_Name, ...] = ()
    allowances: AllowanceRules = AllowanceRules()
    function: tuple[_FunctionTable, ...] = ()
    pointer: tuple[PointerRule, ...] = ()
    call: tuple[CallRule, ...] = ()
    table: tuple[TableRule, ...] = ()
    release: tuple[ReleaseRule, ...] = ()

    def __post_init__(self) -> None:
        _check_addresses(self.entries)


_TABLE_BY_KEY: Mapping[str, type[StrictTable]] = {
    "": _Document,
    "allowances": AllowanceRules,
    "function": _FunctionTable,
    "secret_outputs": SecretOutputRule,
    "pointer": PointerRule,
    "call": CallRule,
    "table": TableRule,
    "release": ReleaseRule,
    "arguments": BufferArgument,
}
_SETTINGS = tuple(setting.name for setting in fields(FunctionRule) if setting.name != "match")


def load_policy(path: Path) -> Policy:
    return parse_policy(read_toml(path), str(path))


def read_toml(path: Path) -> dict[str, Any]:
    label = f"policy {str(path)!r}"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{label} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{label} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{label} is not valid TOML: {error}") from None


def parse_policy(table: Mapping[str, Any], source: str) -> Policy:
    if table.get("version") != VERSION:
        found = f"has version {table['version']!r}" if "version" in table else "has no version"
        raise InputError(f"policy {source!r} {found}; its first line must be `version = {VERSION}`")
    try:
        document = msgspec.convert(table, _Document)
    except msgspec.ValidationError as error:
        raise InputError(f"policy {source!r}: {_explain(str(error))}") from None
    functions = tuple(function.rule() for function in document.function)
    return Policy(
        source,
        functions,
        document.pointer,
        document.allowances,
        document.entries,
        document.call,
        document.table,
        document.release,
    )


def settle(policies: Sequence[Policy], names: Sequence[str]) -> FunctionRule:
    """Merge every rule that matches one of a function's names. Field by field, the last rule that sets it wins."""
    settings = {}
    for policy in policies:
        for rule in policy.rules_for(names):
            for setting in _SETTINGS:
                if (value := getattr(rule, setting)) not in (None, ()):
                    settings[setting] = value
    return FunctionRule(match=tuple(names), **settings)


def check_names(policy: Policy, known: Collection[str], imports: Collection[str] | None = None) -> None:
    """Refuse a name or glob that matches none of the library's functions, or of its imports where those are given."""
    where = f"policy {policy.source!r}:"
    known = frozenset(known)
    for rule in policy.functions:
        for pattern in rule.match:
            require_match(pattern, known, f"{where} [[function]] match")
    for pointer in policy.pointers:
        require_match(pointer.function, known, f"{where} [[pointer]] function")
        _require_names(pointer.targets, known, f"{where} [[pointer]] target")
    _require_names(policy.entries, known, f"{where} entry")
    for call in policy.calls:
        _require_names((call.function, *call.setup), known, f"{where} [[call]] function")
    if imports is not None:
        for pattern in policy.allowances.imports:
            require_match(pattern, imports, f"{where} [allowances.imports]")


def check_release_names(policy: Policy, known: Collection[str]) -> None:
    """`known` are all the functions of the file, since a pool may lie outside its boundary."""
    for rule in policy.releases:
        named = (name for name in rule.functions if not name.startswith("sub_"))
        _require_names(named, known, f"policy {policy.source!r}: [[release]] function")


def require_match(pattern: str, known: Collection[str], what: str) -> None:
    if pattern not in known and not fnmatch.filter(known, pattern):
        raise InputError(f"{what} {pattern!r} matches nothing in the library{_nearest(pattern, known)}")


def _require_names(names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known and not name.startswith("0x"):
            raise InputError(f"{what} {name!r} is not the name of a function in the library{_nearest(name, known)}")


def _check_addresses(names: Iterable[str]) -> None:
    for name in names:
        if name.startswith("0x") and not re.fullmatch(r"0x[0-9a-fA-F]{1,16}", name):
            raise ValueError(f"{name!r} is not a hexadecimal address")


def _nearest(word: str, candidates: Iterable[str]) -> str:
    by_folded = {candidate.casefold(): candidate for candidate in sorted(candidates)}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f"; did you mean {by_folded[close[0]]!r}?" if close else ""


def _choices(word: str, candidates: Collection[str]) -> str:
    return _nearest(word, candidates).removeprefix("; ") or f"choose from {', '.join(candidates)}"


def _explain(message: str) -> str:
    """Reword one of msgspec's messages for someone who is looking at a TOML file."""
    located = re.fullmatch(r"(.*) - at (?:`key` in )?`\$\.([\w.\[\]]*)`", message, re.DOTALL)
    problem, path = located.groups() if located else (message, "")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        table = _TABLE_BY_KEY.get(path.rpartition(".")[2].partition("[")[0], _Document)
        problem = f"unknown key {unknown[1]!r}; {_choices(unknown[1], table.__struct_fields__)}"
    elif problem == "Expected `array`, got `object`" and path in _TABLE_BY_KEY:
        problem = f"write [[{path}]], with double brackets"
    else:
        problem = problem.replace("Object missing required field", "missing key").replace(" | null", "")
        problem = problem.replace("Expected", "expected").replace("`object`", "`table`")
    place = re.sub(r"\[(\d+)\]", lambda index: f" #{int(index[1]) + 1}", path.replace("[...]", "")).replace(".", ", ")
    return f"{place}: {problem}" if place else problem
