"""Gets each function's summary: callees before callers, cycles by component, and on several cores if asked."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import networkx
from msgspec.structs import replace

from zeroize_analysis.workers import Workers
from zeroize_analysis.x86_64.likely_callees import LikelyCallees
from zeroize_analysis.x86_64.summary import UNKNOWN_CALLEE, Callee, Summary
from zeroize_analysis.x86_64.targets import Targets
from zeroize_analysis.x86_64.walk import walk

from .graph import layers, reachable
from .recursion import keeping, untouched_by

Advance = Callable[[int, int], None]

# A cycle starts from the safe side and each round only adds to what is known, so it may stop at any round.
_MOST_ROUNDS = 16
# Fewer functions are walked sooner than they are sent to another process.
_WORTH_SHARING = 32
_CHUNKS_PER_PROCESS = 8


class _Job(NamedTuple):
    """All that a walk depends on, besides the file."""

    entry: int
    callees: frozenset[tuple[int, Callee]]


class Summaries:
    def __init__(self, targets: Targets, large_frame: int, processes: int, advance: Advance) -> None:
        self._targets, self._large_frame, self._processes, self._advance = targets, large_frame, processes, advance
        self._likely_callees = LikelyCallees(targets)
        self._graph = networkx.DiGraph()
        self._settled: dict[int, Summary] = {}
        self._walks: dict[int, dict[_Job, Summary]] = {}  # by function, so that no walk is made twice
        self._pool: Workers[_Job, Summary] | None = None

    def __getitem__(self, entry: int) -> Summary:
        return self._settled[entry]

    def settle(self, roots: Iterable[int], stale: Collection[int] = ()) -> None:
        """Summarises the roots and all that they call. The `stale` are walked again: more of their jumps are known."""
        for entry in stale:
            self._walks[entry].clear()
        unsettled = self._add(roots) | self._with_callers(stale)
        with ExitStack() as workers:
            workers.callback(setattr, self, "_pool", None)  # the pool refers back to all the summaries
            if self._processes > 1 and len(unsettled) >= _WORTH_SHARING:
                self._pool = workers.enter_context(Workers(self._walk, self._processes))
            while unsettled:
                self._settle_components(unsettled)
                missed = [(at, to) for at in unsettled for to in self[at].callees if not self._graph.has_edge(at, to)]
                unsettled = self._add(callee for _, callee in missed)
                self._graph.add_edges_from(missed)
                unsettled |= self._with_callers({caller for caller, _ in missed})

    def _add(self, roots: Iterable[int]) -> set[int]:
        """Puts functions in the graph with their likely callees, and gives those that are new."""
        added: dict[int, set[int]] = {}
        pending = list(roots)
        while pending:
            if (entry := pending.pop()) not in self._graph and entry not in added:
                added[entry] = self._likely_callees.of(entry)
                pending += added[entry]
        self._graph.add_nodes_from(added)
        self._graph.add_edges_from((entry, callee) for entry, callees in added.items() for callee in callees)
        return set(added)

    def _with_callers(self, entries: Iterable[int]) -> set[int]:
        return reachable(self._graph.reverse(copy=False), entries)

    def _settle_components(self, entries: set[int]) -> None:
        for entry in entries:
            self._settled.pop(entry, None)
        for layer in layers(self._graph.subgraph(entries).copy()):
            members = set[int]().union(*layer)
            self._walk_in_rounds(members)
            self._walk_in_rounds({entry for component in layer for entry in self._keep_untouched(component)})

    def _walk_in_rounds(self, members: set[int]) -> None:
        pending = members
        for _ in range(_MOST_ROUNDS):
            # Every job of a round is made before any of them runs, so none sees another's result.
            jobs = [self._job(entry) for entry in pending]
            self._walk_all([job for job in jobs if job not in self._walks.get(job.entry, ())])
            found = {job.entry: self._walks[job.entry][job] for job in jobs}
            changed = [entry for entry, summary in found.items() if summary.as_callee != self._callee(entry)]
            self._settled |= found
            pending = members & {caller for entry in changed for caller in self._graph.predecessors(entry)}

    def _keep_untouched(self, component: set[int]) -> set[int]:
        """Gives the functions that must be walked again, since more is now known of the cycle that they are in."""
        members = {entry: self[entry] for entry in component}
        is_cycle = any(not summary.returning_callees.isdisjoint(component) for summary in members.values())
        if not is_cycle or not (untouched := untouched_by(members, self._callee)):
            return set()
        for entry, summary in members.items():
            self._settled[entry] = replace(summary, as_callee=keeping(summary.as_callee, untouched))
        return component

    def _callee(self, entry: int) -> Callee:
        return self._settled[entry].as_callee if entry in self._settled else UNKNOWN_CALLEE

    def _job(self, entry: int) -> _Job:
        callees = ((callee, self._callee(callee)) for callee in self._graph.successors(entry))
        return _Job(entry, frozenset(pair for pair in callees if pair[1] != UNKNOWN_CALLEE))

    def _walk_all(self, jobs: list[_Job]) -> None:
        summaries: Iterator[Summary] = map(self._walk, jobs)
        if self._pool and len(jobs) >= _WORTH_SHARING:
            chunk = 1 + len(jobs) // (_CHUNKS_PER_PROCESS * self._processes)
            summaries = self._pool.map(jobs, chunk)
        for job, summary in zip(jobs, summaries, strict=True):
            self._walks.setdefault(job.entry, {})[job] = summary
            self._advance(len(self._walks), len(self._graph))

    def _walk(self, job: _Job) -> Summary:
        return walk(job.entry, self._targets, dict(job.callees), self._large_frame)
