"""Searches one process after another, and gathers what is found."""

import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from zeroize_rewrite._batch.heap_wipe import WIPE
from zeroize_rewrite._progress import Progress
from zeroize_rewrite._reports.search import (
    KeyState,
    LoadedFile,
    Moment,
    SearchedProcess,
    SecretFind,
    SoughtSecret,
    Unsearched,
)

from .forms import SPREAD, SPREAD_WORD, is_text
from .learning import KeyUses
from .matcher import MOST_COPIES, Hit, Scan
from .modules import ModuleCache, ModuleIdentity
from .origins import Origins
from .places import Place, Places
from .recognised import RecognisedKey, fingerprint
from .recording import Recording
from .remedies import remedy
from .secret_set import SecretSet
from .snapshot import Snapshot
from .unknown_keys import CHACHA, MOST_KEYS, UnknownKeys

_LINE_BREAK = 6  # bytes between the lines of one text; less than what lies between two heap blocks
_SPREAD_REACH = 1024  # bytes between the vectors of one state: sixteen of the widest
_REGISTER_ROOM = 64  # zeros that keep a register apart from the next
_STACKS = ("live stack", "dead stack", "stack")
_DEAD = ("register", "dead stack", "freed heap")


class _Placed(NamedTuple):
    copy: list[Hit]
    place: Place


class Findings:
    def __init__(
        self, secret_set: SecretSet, progress: Progress, cancelled: threading.Event, seeks_unknown: bool
    ) -> None:
        self._seeks_unknown = seeks_unknown
        self._cancelled = cancelled
        self._secret_set, self._progress, self._modules = secret_set, progress, ModuleCache()
        self.processes: list[SearchedProcess] = []
        self.finds: list[SecretFind] = []
        self.unsearched: list[Unsearched] = []
        self.notes: list[str] = []
        self._pids_by_file: defaultdict[tuple[str, ModuleIdentity], list[int]] = defaultdict(list)
        self._recognised: dict[str, RecognisedKey] = {}  # by name
        self._in_use: dict[int, Moment] = {}  # by the index of a learned key: when it was last seen to be
        self._held = Counter[str]()

    def sought(self) -> list[SoughtSecret]:
        counts, secrets = Counter(find.secret for find in self.finds), []
        for index, secret in enumerate(self._secret_set.secrets):
            sought = SoughtSecret(secret.name, len(secret.value), counts[secret.name])
            if learned := self._secret_set.learned.get(index):
                state: KeyState = "in use" if index in self._in_use else "released"
                sought = replace(sought, fingerprint=learned, state=state, held=self._held[secret.name])
            secrets.append(sought)
        return secrets + [
            SoughtSecret(name, len(each.key), counts[name], fingerprint(each.key))
            for name, each in self._recognised.items()
        ]

    def loaded_files(self) -> list[LoadedFile]:
        """The files whose code the searched processes had loaded, so that a report says which bytes it speaks for."""
        return [LoadedFile(name, *identity, pids) for (name, identity), pids in self._pids_by_file.items()]

    def examine(
        self, snapshot: Snapshot, moment: Moment, recording: Recording | None = None, uses: KeyUses | None = None
    ) -> None:
        self._secret_set.read_key_logs()
        self._secret_set.read_changed_files()
        scan, unknown = Scan(self._secret_set.matcher), UnknownKeys()
        passes = [unknown.cover] if self._seeks_unknown else []
        if self._secret_set.secrets or not passes:
            passes.append(scan.cover)
        total, done = sum(map(len, snapshot.contents)), 0

        def advance(size: int) -> None:
            nonlocal done
            if self._cancelled.is_set():
                raise CancelledError
            done += size
            self._progress.advance(done, total * len(passes))

        for cover, part in product(passes, snapshot.contents):
            cover(snapshot.read_contents, part.start, part.stop, advance)
        copies, keys = _copies(scan.hits()), unknown.keys()
        extents = [*map(_extent, copies), *(range(key.start, key.end) for key in keys)]
        origins = Origins(recording) if recording and not recording.failure else None
        places = Places(snapshot, extents, origins, self._modules)
        placed = [*self._in_registers(snapshot), *_in_memory(copies, places)]
        if uses:
            placed = self._without_held(placed, uses, moment)
        finds = [*(self._find(snapshot, *each) for each in placed), *self._unknown(snapshot, keys, places)]
        if unknown.is_full:
            self.notes.append(f"only the first {MOST_KEYS:,} copies of unknown keys are listed for a process")
        self.finds += finds
        self._add_loaded_files(snapshot)
        self.processes.append(SearchedProcess(snapshot.pid, snapshot.program, moment, len(snapshot.threads), total))
        self.unsearched += snapshot.unsearched
        self.notes += snapshot.notes
        for name in sorted({self._secret_set.secrets[pattern.secret].name for pattern in scan.capped()}):
            self.notes.append(f"{name}: only the first {MOST_COPIES:,} copies of a form are listed for a process")
        is_origin_missed = any(find.place.endswith(("heap", "anonymous memory")) for find in finds)
        if recording and recording.failure and is_origin_missed:
            self.notes.append(f"who allocated and freed in {snapshot.program} is not known: {recording.failure}")

    def _add_loaded_files(self, snapshot: Snapshot) -> None:
        """The name of a file that was replaced ends in " (deleted)", so its successor is not taken for it."""
        for name, mapping in {m.name: m for m in snapshot.mappings if m.is_file and "x" in m.access}.items():
            identity = self._modules.identity(snapshot.file_of(mapping)) or ModuleIdentity()
            self._pids_by_file[name, identity].append(snapshot.pid)

    def _in_registers(self, snapshot: Snapshot) -> Iterator[_Placed]:
        """Searches all the registers of a thread as one block, since each block has a fixed cost."""
        for thread in snapshot.threads:
            names, starts, block = [], [], bytearray()
            for name, content in thread.registers().items():
                if any(content):
                    names.append(name)
                    starts.append(len(block))
                    block += content + bytes(_REGISTER_ROOM - len(content) % 8)
            hits = defaultdict(list)
            for hit in self._secret_set.matcher.hits_in(bytes(block)):
                hits[bisect_right(starts, (hit.start + hit.end) // 2) - 1].append(hit)
            for index in sorted(hits):
                place = Place("register", f"{names[index]} of thread {thread.tid}", thread.tid, register=names[index])
                yield from (_Placed(copy, place) for copy in _copies(hits[index]))

    def _without_held(self, placed: list[_Placed], uses: KeyUses, moment: Moment) -> list[_Placed]:
        """A key in use has to be somewhere. What it leaves in dead memory will outlast it, and so still counts."""
        live = [(copy[0].pattern.secret, _extent(copy)) for copy, place in placed if place.kind not in _DEAD]
        in_use = uses.in_use(live) & self._secret_set.learned.keys()
        for key in uses.seen - in_use:
            if self._in_use.get(key) == "exit":  # in a child that has ended since
                del self._in_use[key]
        self._in_use |= dict.fromkeys(in_use, moment)
        rest = []
        for each in placed:
            if (key := each.copy[0].pattern.secret) in in_use and each.place.kind not in _DEAD:
                self._held[self._secret_set.secrets[key].name] += 1
            else:
                rest.append(each)
        return rest

    def _unknown(self, snapshot: Snapshot, keys: list[RecognisedKey], places: Places) -> Iterator[SecretFind]:
        for each in keys:
            place = places.of(range(each.start, each.end))
            if not (place.is_constant and each.kind == CHACHA):  # or it is the cipher's constant, before some other
                self._recognised[name := f"unknown {each.kind}, {fingerprint(each.key)}"] = each
                yield _find_at(snapshot, place, name, each.form, len(each.key), each.start)

    def _find(self, snapshot: Snapshot, copy: list[Hit], place: Place) -> SecretFind:
        pattern = copy[0].pattern
        secret = self._secret_set.secrets[pattern.secret]
        if pattern.form == SPREAD:
            whole = _size(copy) >= len(secret.value)
        else:
            whole = sum(hit.end - hit.start for hit in copy) >= len(pattern.data)
        size = len(pattern.source) if whole and pattern.form != SPREAD else _size(copy)
        find = _find_at(snapshot, place, secret.name, pattern.form, size, copy[0].start)
        return replace(find, whole=whole, chance=self._chance(snapshot, copy) if _is_short(copy) else None)

    def _chance(self, snapshot: Snapshot, copy: list[Hit]) -> str:
        if is_text(copy[0].pattern.source):
            return "other text may share a piece this short"
        size = _size(copy)
        tries = max(1, self._secret_set.matcher.thirds_up_to(size) * sum(map(len, snapshot.contents)))
        if (odds := 256**size / tries) < 2:
            return "so much memory is likely to hold a piece this short by chance; search again with a new key"
        return f"by chance, up to 1 in {float(f'{odds:.2g}'):,.0f} such searches finds a piece this short"


def _find_at(snapshot: Snapshot, place: Place, secret: str, form: str, size: int, address: int) -> SecretFind:
    return SecretFind(
        secret=secret,
        form=form,
        size=size,
        whole=True,
        pid=snapshot.pid,
        place=place.kind,
        where=place.description,
        address=None if place.register else address,
        thread=place.thread,
        register=place.register,
        file=place.file,
        origin=place.origin,
        frames=list(place.frames),
        remedy=remedy(place.kind, place.origin, WIPE in snapshot.file_names, place.register),
    )


def _in_memory(copies: list[list[Hit]], places: Places) -> Iterator[_Placed]:
    for copy in copies:
        place = places.of(_extent(copy))
        if place.is_constant and _is_short(copy):  # it was there before the secret was
            continue
        # One word has 32 bits, which gigabytes of arrays would match by chance. A stack is too small for that.
        if _size(copy) > SPREAD_WORD or copy[0].pattern.form != SPREAD or place.kind in _STACKS:
            yield _Placed(copy, place)


def _extent(copy: list[Hit]) -> range:
    return range(copy[0].start, copy[0].end)


def _is_short(copy: list[Hit]) -> bool:
    """Whether it counts only because it is a third."""
    pattern = copy[0].pattern
    return bool(pattern.thirds) and all(hit.is_part for hit in copy) and _size(copy) < pattern.shortest_piece()


def _copies(hits: list[Hit]) -> list[list[Hit]]:
    """Groups the hits that are one copy: the lines of a wrapped text, or the vectors of one state."""
    copies: list[list[Hit]] = []
    for hit in sorted(hits, key=lambda hit: (hit.pattern.secret, hit.pattern.form, hit.start)):
        if copies and _continues(copies[-1][-1], hit):
            copies[-1].append(hit)
        else:
            copies.append([hit])
    return copies


def _continues(last: Hit, hit: Hit) -> bool:
    if (last.pattern.secret, last.pattern.form) != (hit.pattern.secret, hit.pattern.form):
        return False
    if hit.pattern.form == SPREAD:
        return hit.start - last.end <= _SPREAD_REACH
    return hit.start - last.end <= _LINE_BREAK and hit.offset == last.offset + last.end - last.start


def _size(copy: list[Hit]) -> int:
    if copy[0].pattern.form == SPREAD:
        return SPREAD_WORD * len({hit.pattern.source for hit in copy})
    return sum(hit.size for hit in copy)
