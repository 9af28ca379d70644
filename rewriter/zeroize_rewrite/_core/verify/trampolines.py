"""Runs each shape of trampoline and stub in a hardened image, and every detour, on each processor level."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise, product

from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import MARK_STACK
from zeroize_analysis.workers import Workers, ahead
from zeroize_analysis.x86_64.decode import Decoder, operation
from zeroize_patches.specs import Exit, PointerJump, RspWrite, Stub, Trampoline, WrapStrategy
from zeroize_patches.x86_64 import memory
from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.processor import AVX, AVX512, SSE2
from zeroize_patches.x86_64.wiping.trampolines import frame_size, wipe_length

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._progress import SILENT, Progress

from . import inner_paths, leaving, unbelieved_marks
from .accounts.whole_file import account_for_bytes
from .bookkeeping import bookkeeping_runs
from .breach import BreachError, blaming
from .call_paths import CallPath, call_paths
from .isolated_trial import trial_of
from .lookups import lookup_runs
from .partial_boundary import partial_runs
from .release_wipes import release_runs
from .representatives import Representatives
from .speculation import check_fences
from .trampoline_emulator import BASE, MEMBER_SIZE, MEMBERS, Others, TrampolineEmulator, added_code
from .trial import Trial

LEVELS = {SSE2: "SSE2", AVX: "AVX", AVX512: "AVX-512"}
_DETOUR_DEPTH = 1 << 16
_ROOM = RED_ZONE + MARK_STACK + 8  # that a function has reserved wherever a stub or a detour runs
_RUNS_A_JOB = 500
_WORTH_FORKING = 200
_TRACKED = (WrapStrategy.TRACKED_FRAME, WrapStrategy.FORWARDING_FRAME)

Run = Callable[[], None]
_Use = tuple[Callable[[Trial], None], Others]


def check_hardened(
    stock: Image, hardened: Image, manifest: Manifest, progress: Progress = SILENT, processes: int = 1
) -> int:
    """Gives the number of runs. More than one process means forking, which only a program without threads may do."""
    if len(manifest.entries) < _WORTH_FORKING:
        processes = 1
    with ahead(partial(Representatives, hardened, manifest), forks=processes > 1) as representatives:
        with blaming("the file"):
            account_for_bytes(stock, hardened, manifest)
        progress.begin(f"verifying {len(manifest.entries)} trampolines on SSE2, AVX and AVX-512")
        runs = [*_Schedule(stock, hardened, manifest, representatives()).runs()]
    jobs = [partial(_run_all, runs[start : start + _RUNS_A_JOB]) for start in range(0, len(runs), _RUNS_A_JOB)]
    done = 0
    for count in _results(jobs, processes):
        done += count
        progress.advance(done, len(runs))
    return done


def _run_all(runs: Sequence[tuple[str, Run]]) -> int:
    for what, run in runs:
        with blaming(what):
            run()
    return len(runs)


def _results(jobs: Sequence[Callable[[], int]], processes: int) -> Iterator[int]:
    if processes == 1:
        yield from (job() for job in jobs)
        return
    with Workers[int, int](lambda number: jobs[number](), min(processes, len(jobs))) as workers:
        yield from workers.map(range(len(jobs)))


class _Schedule:
    """Each run, with what to blame if it fails. Each process makes its emulators as it needs them."""

    def __init__(self, stock: Image, hardened: Image, manifest: Manifest, representatives: Representatives) -> None:
        self._hardened, self._manifest, self._settings = hardened, manifest, manifest.settings
        self._code = added_code(hardened, manifest.code)
        self._names = {symbol.value: symbol.full_name for _, symbol in stock.exports}
        self._entries = [(manifest.code + offset, entry) for offset, entry in manifest.entries]
        self._moved = {moved.address: moved for moved in manifest.additions.steps}
        self._exits = {at: step.action for at, step in self._moved.items() if isinstance(step.action, Exit)}
        self._starts = {place.address: manifest.code + place.start for place in manifest.moved}
        self._paths = [*call_paths(manifest)]
        self._jumps = self._jumps_by_site(hardened)
        self._representatives = representatives
        self._chosen = self._representatives.entries(self._entries)
        self._inside = stock.code_ranges[0][0] if stock.code_ranges else 0  # a place in the library to return to
        if manifest.partial:
            self._inside = manifest.partial.inside[0][0] + 1
        self._emulators = cache(self._make_emulator)

    def runs(self) -> Iterator[tuple[str, Run]]:
        if self._settings.speculative:
            yield "speculation", self._check_fences
        for level in LEVELS:
            yield from self._trampolines(level)
        yield from self._path_runs()
        yield from self._detour_runs()
        yield from bookkeeping_runs(self._hardened, self._manifest)
        yield from self._leaving_runs()
        yield from lookup_runs(self._hardened, self._manifest, partial(self._emulator, AVX))
        yield from partial_runs(self._hardened, self._manifest)
        yield from release_runs(self._hardened, self._manifest)

    def _emulator(self, level: int, others: Others = Others.NONE) -> TrampolineEmulator:
        emulator = self._emulators(level)
        emulator.open_calls(memory.addresses(self._manifest.data), others)
        return emulator

    def _make_emulator(self, level: int) -> TrampolineEmulator:
        manifest = self._manifest
        emulator = TrampolineEmulator(self._hardened, manifest.code, self._code, level)
        if level == AVX512 and self._settings.isolation:
            emulator.give_key(memory.addresses(manifest.data))
        emulator.join_group(memory.addresses(manifest.data), self._settings)
        for body, real in manifest.bodies.items():
            emulator.stop_at(body, real)
        for previous, place in pairwise([None, *manifest.moved]):
            assert place is not None
            moved = self._moved[place.address]
            if moved.runs_plain_copy:  # it would fault on made-up operands, and `check_copies` has seen it
                emulator.stop_at(manifest.code + place.copy, place.address)
            elif previous and isinstance(self._moved[previous.address].action, RspWrite):
                emulator.stop_before(manifest.code + place.start, place.address)
        return emulator

    def _jumps_by_site(self, hardened: Image) -> dict[int, list[CallPath]]:
        """For the jumps of frameless functions. One that was retargeted leads to its stub."""
        by_start, found = defaultdict[int, list[CallPath]](list), defaultdict[int, list[CallPath]](list)
        for path in (path for path in self._paths if path.jump):
            (by_start[path.start] if path.site is None else found[path.site]).append(path)
        decoder = Decoder(hardened)
        for site in (site for _, entry in self._entries for site in entry.exits if site not in self._moved):
            jump = decoder.at(site)
            found[site] = by_start[int(jump.text, 0)] if jump and jump.text.startswith("0x") else []
        return found

    def _waits_at(self, site: int) -> bool:
        """Whether this last jump leads to a stub that wipes before a wait. Native tests run those."""
        jump, code = Decoder(self._hardened).at(site), self._manifest.code
        starts = (hex(code + at) for at, stub in self._manifest.stubs if stub.leaving and stub.jump)
        return jump is not None and jump.text in starts

    def _check_fences(self) -> None:
        reals = {hex(entry.real) for _, entry in self._entries} | set(map(hex, self._manifest.bodies))
        starts = [at + i.size for at, i in self._code.items() if i.mnemonic == "call" and i.text in reals]
        check_fences(self._code, starts)

    def _trampolines(self, level: int) -> Iterator[tuple[str, Run]]:
        shapes, lengths = set(), set()
        for number, (address, entry) in enumerate(self._entries):
            # Each length enters the ladder at a rung of its own, and each frameless function has its own exits.
            is_chosen, is_new = address in self._chosen, wipe_length(entry) not in lengths or entry.is_frameless
            lengths.add(wipe_length(entry))
            if not is_chosen and not (is_new and level == AVX):
                continue
            what = f"{self._names.get(entry.real, f'sub_{entry.real:x}')} on {LEVELS[level]}"
            for site in entry.exits if entry.is_frameless else (None,):
                if site is not None and site not in self._exits:
                    yield from ((what, partial(self._last_jump, level, address, entry, p)) for p in self._jumps[site])
                    if not self._jumps[site] and not self._waits_at(site):
                        yield what, partial(_fail, f"its exit at {site:#x} is missing")
                    continue
                yield what, partial(self._call, level, address, entry, site, number % 4 * 16)
                shape = wipe_length(entry), entry.strategy, entry.copied, entry.isolated
                if not is_chosen or shape in shapes:
                    continue
                shapes.add(shape)
                yield what, partial(self._call, level, address, entry, site, 8)  # a caller that misaligns rsp
                for is_deep in () if self._settings.signals == "ignore" else (True, False):
                    run = partial(self._call, level, address, entry, site, 16 if is_deep else 0, is_deep)
                    yield f"the function at {entry.real:#x}, after a signal on {LEVELS[level]}", run

    def _trial(
        self, level: int, entry: Trampoline, exit: Exit | None = None, skew: int = 0, others: Others = Others.NONE
    ) -> Trial:
        if exit is not None:
            if exit.clearing is None:
                raise BreachError("an exit clears nothing")
            entry = replace(entry, clearing=exit.clearing)
        trial = trial_of(self._emulator(level, others), self._settings, entry, skew)
        trial.is_exact = exit is None or exit.reserve == entry.reserve
        return trial

    def _call(
        self, level: int, address: int, entry: Trampoline, site: int | None, skew: int, is_deep: bool | None = None
    ) -> None:
        """With `is_deep`, a signal comes at the bottom or the top of the function's reserve."""
        exit = None if site is None else self._exits[site]
        trial = self._trial(level, entry, exit, skew)
        if exit:  # which another, deeper function may share
            trial.deepest -= exit.reserve
        trial.exit_detour = None if site is None else self._starts[site]

        def interrupt() -> None:
            trial.signal(trial.deepest + RED_ZONE if is_deep else trial.body_rsp)
            trial.leave_body()

        if is_deep is not None:
            trial.inside = interrupt
        trial.run(address, exit.reserve if exit else 0)

    def _last_jump(self, level: int, address: int, entry: Trampoline, path: CallPath) -> None:
        trial = self._trial(level, entry, path.jump.exit if path.jump else None)
        inner_paths.as_last_jump(trial, path)
        trial.run(address, path.jump.onward.reserve + path.jump.exit.reserve if path.jump else 0)

    def _host(self, *strategies: WrapStrategy) -> tuple[int, Trampoline] | None:
        """An entry point to run the library's inner paths under, told of all the stack that its trampoline wipes."""
        hosts = [(at, entry) for at, entry in self._entries if entry.strategy in strategies]
        if not hosts:
            return None
        address, host = min(
            hosts, key=lambda pair: (pair[1].isolated is not None, pair[1].reserve < _ROOM, pair[1].reserve)
        )
        return address, replace(host, reserve=wipe_length(host) - frame_size(host))

    def _path_runs(self) -> Iterator[tuple[str, Run]]:
        """On one level only: these use no vector register."""
        host, forwarding = self._host(*_TRACKED), self._host(WrapStrategy.FORWARDING_FRAME)

        def hosted(use: _Use, path: CallPath, address: int, entry: Trampoline) -> None:
            set_up, others = use
            trial = self._trial(AVX, entry, others=others)
            set_up(trial)
            reserves = [path.mark.reserve] if path.mark else []
            reserves += [path.jump.exit.reserve, path.jump.onward.reserve] if path.jump else []
            trial.run(address, sum(reserves))

        def alone(path: CallPath, caller: int) -> None:
            inner_paths.without_frame(self._emulator(AVX), self._settings, path, caller)

        for path in self._representatives.call_paths(self._paths):
            for name, caller in self._callers(path):
                if host and host[1].reserve >= _ROOM and not path.jump:
                    yield from ((name, partial(hosted, use, path, *host)) for use in self._uses(path, host[1], caller))
                yield name, partial(alone, path, caller)
            may_be_last = (path.hands_over or path.site) and not path.takes_rbp
            if forwarding and may_be_last and not path.jump and not path.mark:
                yield path.name, partial(self._last_jump, AVX, *forwarding, path)

    def _callers(self, path: CallPath) -> Iterator[tuple[str, int]]:
        """Return addresses, from the library's base: its own, and the first and the last in each other member."""
        yield path.name, self._inside
        group = self._settings.group
        for start in MEMBERS[: group.peers if group and path.serves_members else 0]:
            yield from ((f"{path.name}, from a member of its group", start + at - BASE) for at in (1, MEMBER_SIZE))

    def _uses(self, path: CallPath, host: Trampoline, inside: int) -> Iterator[_Use]:
        """Gives each use that a function below a tracked frame can make of the path."""
        mark = path.mark
        makes_frame = mark is not None and mark.copied is not None and not path.hands_over
        if not (makes_frame and self._settings.distrusts_hints):
            for others in (Others.NONE, Others.OPEN) if mark else (Others.NONE,):
                yield partial(inner_paths.under_frame, path=path, inside=inside), others
        if mark is None or not makes_frame or host.isolated:  # a private stack has hints of its own
            return
        full = Others.OPEN_WITH_FULL_TRAIL
        for returns in (True, False):
            yield partial(unbelieved_marks.as_call, path=path, mark=mark, inside=inside, returns=returns), full
        if inside != self._inside:
            return
        for _, end in () if self._settings.is_partial else self._manifest.frameless_calls[:1]:
            yield partial(unbelieved_marks.as_call, path=path, mark=mark, inside=end, returns=True), Others.OPEN
        if not path.takes_rbp:
            yield partial(unbelieved_marks.as_jump, path=path, mark=mark), full

    def _leaving_runs(self) -> Iterator[tuple[str, Run]]:
        host = self._host(WrapStrategy.TRACKED_FRAME)
        fixed = [(at, entry) for at, entry in self._entries if entry.real == self._manifest.waiting_fixed_frame]
        hosts = [*filter(None, [host]), *fixed]

        def hosted(start: int, stub: Stub, level: int, others: Others, address: int, entry: Trampoline) -> None:
            trial = self._trial(level, entry, others=others)
            leaving.as_last_jump(trial, start, stub)
            trial.run(address, stub.mark.reserve if stub.mark else 0)

        stubs = [(self._manifest.code + at, stub) for at, stub in self._manifest.stubs if stub.leaving]
        for (start, stub), (address, entry) in product(stubs, hosts):
            if leaving.is_emulated(stub) and not entry.isolated and (entry.strategy in _TRACKED or not stub.mark):
                for level, others in zip(LEVELS, (Others.NONE, Others.OPEN, Others.NONE), strict=True):
                    yield f"the stub at {start:#x}", partial(hosted, start, stub, level, others, address, entry)

    def _detour_runs(self) -> Iterator[tuple[str, Run]]:
        host, settings = self._host(*_TRACKED), self._settings

        def hosted(at: int, reserve: int, address: int, entry: Trampoline) -> None:
            trial, moved = self._trial(AVX, entry), self._moved[at]
            inner_paths.moving_rsp_under_frame(trial, moved, self._starts[at])
            steps = [abs(each) for each in operation(moved.mnemonic, moved.operands).operands if isinstance(each, int)]
            trial.run(address, _DETOUR_DEPTH + reserve + sum(steps) % (1 << 25))

        def alone(check: Callable[..., None], at: int) -> None:
            check(self._emulator(AVX), settings, self._moved[at], self._starts[at], self._inside)

        for at, moved in self._moved.items():
            what = f"the detour for {at:#x}"
            if isinstance(moved.action, RspWrite):
                # A step up that the host does not cover would wipe its frame.
                is_covered = host and not settings.distrusts_hints and host[1].reserve >= moved.action.reserve + _ROOM
                if host and host[1].reserve >= _ROOM and (is_covered or not inner_paths.raises_by_a_constant(moved)):
                    yield what, partial(hosted, at, moved.action.reserve, *host)
                yield what, partial(alone, inner_paths.raising_rsp, at)
                if not moved.action.is_release:
                    yield what, partial(alone, inner_paths.lowering_rsp, at)
            elif (at in self._exits or moved.after_call) and not isinstance(moved.action, PointerJump):
                yield what, partial(alone, inner_paths.sweeping, at)


def _fail(why: str) -> None:
    raise BreachError(why)
