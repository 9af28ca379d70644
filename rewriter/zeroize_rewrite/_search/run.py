"""A search from start to end: read the secrets, stop the target, search it, make the report."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.circumstances import circumstances
from zeroize_rewrite._reports.envelope import tool_version
from zeroize_rewrite._reports.search import Search, SearchVerdict, Unsearched
from zeroize_rewrite._reports.text import counted
from zeroize_rewrite._system import ptrace
from zeroize_rewrite._system.launch import check_command, launched
from zeroize_rewrite._system.process import descendants

from .conduct import Conduct
from .dumps import opened_dump
from .findings import Findings
from .live import EndedError, stopped_process
from .secret_set import SecretSet
from .tracer import TRACE_OPTIONS, IsDue, Tracer

_TRUSTED_FIELDS = (
    "format",
    "tool_version",
    "source",
    "verdict",
    "moment",
    "form",
    "place",
    "remedy",
    "chance",
    "state",
    "sha256",
    "circumstances",
)
_NONE_LEARNED = "no key passed through a function that the profiles list; code without symbols cannot be watched"
_HIGHEST_PID = 1 << 22


@dataclass(frozen=True, repr=False)
class SearchRequest:
    pid: int | None
    core: Path | str | None
    command: Sequence[Path | str] | None
    secrets: Sequence[bytes]
    secret_files: Sequence[Path | str]
    keys: Sequence[Path | str]
    keylogs: Sequence[Path | str]
    after: float | None
    origins: bool
    children: bool = False
    unknown_keys: bool = False
    learn: bool = False

    def check(self) -> None:
        if [self.pid, self.core, self.command].count(None) != 2:
            raise InputError("say what to search: one of --pid PID, --core FILE, or a command after --")
        if self.pid is not None and not 0 < self.pid <= _HIGHEST_PID:
            raise InputError("that is not a process id")
        if self.command is not None:
            check_command(self.command)
        if self.after is not None and (self.command is None or not 0 <= self.after < math.inf):
            raise InputError("--after takes a number of seconds, and goes with a command")
        if self.children and self.pid is None:
            raise InputError("--children goes with --pid; the children of a command are always searched")
        sources = (self.secrets, self.secret_files, self.keys, self.keylogs)
        if any(isinstance(source, str | bytes | Path) for source in sources):
            raise InputError("secrets, secret_files, keys and keylogs must be lists")
        if self.learn and self.command is None:
            raise InputError("--learn goes with a command, since it must see the keys as they are set up")
        if not any((*sources, self.unknown_keys, self.learn)):
            raise InputError("say what to look for, with --secret, --secret-file, --key, --keylog or --learn")

    def secret_set(self) -> SecretSet:
        files, keys, logs = ([*map(Path, paths)] for paths in (self.secret_files, self.keys, self.keylogs))
        return SecretSet(self.secrets, files, keys, logs)


@dataclass(frozen=True)
class Setting:
    """How a command is run, by one that also exercises it."""

    stdin: int | None = None
    is_due: IsDue | None = None
    # Entered once the command has started, and left when it has ended, before its key log is read for the last time.
    meanwhile: Callable[[], AbstractContextManager[object]] = nullcontext


def run_search(request: SearchRequest, progress: Progress) -> Search:
    request.check()
    secret_set = request.secret_set()
    if request.command is not None:
        progress.begin(f"running {request.command[0]}")
        result, _ = search_command(request, secret_set, Setting(), progress)
        if not result.finds and not result.exit_status:  # a find or a failure says more than a missing key log
            secret_set.require_key_logs()
        return result
    secret_set.read_key_logs()
    secret_set.require_key_logs()
    _ = secret_set.matcher  # built now, so that no process is paused meanwhile
    cancelled = threading.Event()
    findings = Findings(secret_set, progress, cancelled, request.unknown_keys)
    if request.core is not None:
        progress.begin(f"searching {request.core}")
        with opened_dump(Path(request.core)) as snapshot:
            findings.examine(snapshot, "core")
        return _report(request, secret_set, findings, "core", str(request.core))
    progress.begin(f"searching process {request.pid}")
    ptrace.on_own_thread(lambda: _attach(request.pid or 0, request.children, findings), cancelled)
    return _report(request, secret_set, findings, "process", findings.processes[0].program)


def search_command(
    request: SearchRequest, secret_set: SecretSet, setting: Setting, progress: Progress
) -> tuple[Search, Conduct]:
    assert request.command is not None
    _ = secret_set.matcher
    cancelled = threading.Event()
    findings = Findings(secret_set, progress, cancelled, request.unknown_keys)
    tracer = ptrace.on_own_thread(lambda: _follow(request, secret_set, setting, findings, cancelled), cancelled)
    return _report(
        request, secret_set, findings, "command", str(request.command[0]), tracer.exit_status
    ), tracer.conduct


def _report(
    request: SearchRequest,
    secret_set: SecretSet,
    findings: Findings,
    source: Literal["process", "core", "command"],
    target: str,
    status: int | None = None,
) -> Search:
    result = Search(
        tool_version=tool_version(),
        source=source,
        target=target,
        exit_status=status,
        verdict=_verdict(findings, status),
        secrets=findings.sought(),
        processes=findings.processes,
        finds=findings.finds,
        unsearched=findings.unsearched,
        notes=list(dict.fromkeys(findings.notes + secret_set.notes())),
        files=findings.loaded_files(),
        circumstances=circumstances(),
        unknown_keys=request.unknown_keys,
    )
    return _redacted(result, secret_set)


def _attach(pid: int, with_children: bool, findings: Findings) -> None:
    """One process is paused at a time."""
    with stopped_process(pid) as snapshot:
        findings.examine(snapshot, "running")
    children = [child for child in descendants(snapshot.pid) if child != os.getpid()]
    if children and not with_children:
        findings.notes.append(f"it has {counted(len(children), 'child', 'children')}, which --children searches too")
    for child in children if with_children else ():
        try:
            with stopped_process(child) as snapshot:
                findings.examine(snapshot, "running")
        except EndedError:
            continue
        except InputError as error:
            findings.unsearched.append(Unsearched(child, str(error)))


def _follow(
    request: SearchRequest, secret_set: SecretSet, setting: Setting, findings: Findings, cancelled: threading.Event
) -> Tracer:
    advice = "search a core file instead"
    with (
        launched(request.command or (), os.environ, TRACE_OPTIONS, advice, stdin=setting.stdin) as pid,
        setting.meanwhile(),
    ):
        tracer = Tracer(pid, findings.examine, request.origins, secret_set if request.learn else None, cancelled)
        tracer.follow(request.after, setting.is_due)
    findings.unsearched += tracer.unsearched
    findings.notes += tracer.notes
    if request.after is not None and all(process.moment == "exit" for process in findings.processes):
        findings.notes.append("the command ended before its time was up, and was searched at its exit")
    known = len(secret_set.secrets)
    secret_set.read_key_logs()
    if len(secret_set.secrets) > known:
        reason = "secrets that reached the key log only after the last search were not looked for"
        findings.unsearched.append(Unsearched(pid, reason))
    findings.unsearched += [Unsearched(pid, reason) for reason in sorted(secret_set.not_learned)]
    if request.learn and not secret_set.secrets:
        findings.unsearched.append(Unsearched(pid, _NONE_LEARNED))
    elif request.learn and not secret_set.learned:
        findings.notes.append(_NONE_LEARNED.replace("no key", "no other key"))
    return tracer


def _verdict(findings: Findings, status: int | None) -> SearchVerdict:
    if findings.finds:
        return "found"
    # A command that failed may never have used the secret.
    return "incomplete" if findings.unsearched or status or not findings.processes else "nothing found"


def _redacted(result: Search, secret_set: SecretSet) -> Search:
    """Paths and symbols come from outside: one may not be UTF-8, or may itself spell a secret."""

    @cache
    def cleaned(text: str) -> str:
        return secret_set.redacted(text.encode(errors="surrogateescape"))

    def walk(value: Any) -> Any:
        if isinstance(value, msgspec.Struct):
            fields = msgspec.structs.asdict(value)
            return type(value)(
                **{name: each if name in _TRUSTED_FIELDS else walk(each) for name, each in fields.items()}
            )
        if isinstance(value, list):
            return [walk(each) for each in value]
        return cleaned(value) if isinstance(value, str) else value

    shown: Search = walk(result)
    return shown
