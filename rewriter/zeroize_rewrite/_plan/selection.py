"""Chooses the functions that make up a partial boundary: the crypto code, and those that hand it keys."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from zeroize_analysis import libc
from zeroize_analysis.program.census import Census

from zeroize_rewrite._knowledge.library import Knowledge
from zeroize_rewrite._knowledge.signs import functions_with_signs, some_of

# A caller is taken in unless it brings more code than this with it. Past that it is the program, not its crypto.
_MOST_FOR_CALLER = 64 << 10
_MOST_FOR_SIGN = 1 << 20
_MOST_FOR_ENDING = 4 << 10  # a panic or an assertion may lead to half of a program; it is then given an allowance
_CALLER_LEVELS = 3  # of callers that may wait
_DATA_HOPS = 4  # from a function, through tables of tables, to another
# Field arithmetic and some permutations have no constants. They are dense in these, and lie near code that has some.
_MIXING = re.compile(r"v?p?xor.*|ro[lr]x?|sh[lr]d|mulx?|ad[co]x?|sbb|v?pmuludq|v?ps[lr]l[dq]|vpro[lr].*|vpmadd52.*")
_LEAST_MIXING, _MIXING_SHARE, _NEAR = 40, 0.15, 32 << 10


@dataclass(frozen=True)
class Selection:
    members: frozenset[int]
    # Their calls to each other need no wipe. The others may run for long, so what they call wipes for itself.
    inside: frozenset[int]
    named: frozenset[int]  # by the user
    callers: frozenset[int]  # members that only hand keys on, and that may wait
    left_out: frozenset[int]  # they would be members, but bring too much code
    endings: frozenset[int]  # functions that never return, and are not analysed
    found_by: tuple[str, ...]


def select_everything(census: Census, named: Collection[int]) -> Selection:
    members, none = frozenset(census.functions.union(named)), frozenset[int]()
    return Selection(members, none, frozenset(named), none, none, none, ("the whole file",))


def select_crypto(census: Census, knowledge: Knowledge, named: Collection[int], every_function: bool) -> Selection:
    selector, found_by = _Selector(census), []
    for library, functions in knowledge.embedded_functions().items():
        selector.add_library(functions & census.functions)
        found_by.append(f"the names of {library}")
    signs = {at: names for at, names in functions_with_signs(census).items() if at not in selector.members}
    if signs:
        selector.add_signs(signs.keys())
        found_by.append(f"signs of {some_of(sorted(set[str]().union(*signs.values())))}")
    selector.widen()
    if named:
        selector.add_named(named)
        found_by.append("--entry")
    selector.add_jump_targets()
    members = frozenset(selector.reached if every_function else selector.members)
    return Selection(
        members=members,
        inside=frozenset(() if every_function else selector.inside.difference(named)),
        named=frozenset(named),
        callers=frozenset(selector.callers.difference(named)),
        left_out=frozenset(selector.left_out - members),
        endings=frozenset(selector.endings - members),
        found_by=tuple(found_by),
    )


class _Selector:
    def __init__(self, census: Census) -> None:
        self._census = census
        self.members: set[int] = set()
        self.inside: set[int] = set()
        self.callers: set[int] = set()
        self.left_out: set[int] = set()
        self.endings: set[int] = set()
        self.reached: set[int] = set()  # all that must be analysed
        self._is_cut_off, self._is_dense = cache(self._find_cut_off), cache(self._find_dense)
        self._brief: dict[int, bool] = {}

    def add_library(self, functions: set[int]) -> None:
        """A library's own calls count as inside, as they do when it is a file of its own."""
        self._add(functions, is_library=True)
        self._add_dependents(functions, is_library=True)

    def add_signs(self, functions: Iterable[int]) -> None:
        ordered, found = sorted(self._census.functions), self._admitted(functions, _MOST_FOR_SIGN)
        pending = sorted(found)
        while pending:
            start = pending.pop()
            end = start + self._census.size(start)
            near = ordered[bisect_left(ordered, start - _NEAR) : bisect_left(ordered, end + _NEAR)]
            dense = self._admitted(at for at in near if at not in self.members and self._is_dense(at))
            found |= dense
            pending += dense
        self._add_dependents(found, is_library=False)

    def add_named(self, functions: Collection[int]) -> None:
        self._add(set(functions), is_library=False)

    def widen(self) -> None:
        """Upwards through all that is soon over, and then through a few levels of callers that are not."""
        level = set(self.members)
        for _ in range(_CALLER_LEVELS):
            waiting: set[int] = set()
            while level:
                above = {caller for each in level for caller in self._users(each)} - self.members
                admitted = self._admitted(above & self._census.returning)
                waiting |= admitted - self.inside
                level = admitted & self.inside
                level |= self._add_dependents(level, is_library=False)
            self.callers |= waiting
            level = waiting

    def add_jump_targets(self) -> None:
        """A function that is no more than a jump has no room for a head, so what it leads to stands in for it."""
        census = self._census
        while found := {to for at in self.members if census.is_thunk(at) for to in census.callees[at]} - self.members:
            self._add(found, is_library=False)

    def _users(self, function: int) -> Iterator[int]:
        census = self._census
        yield from census.callers[function] & census.functions
        for holder, is_through_data in census.holders(function, _DATA_HOPS):
            if is_through_data and (holder in census.calling_pointers or holder in census.jumping_to_pointers):
                yield holder

    def _add(self, functions: set[int], is_library: bool) -> None:
        self.members |= functions
        self.reached |= self._new_code(functions, None) or set()
        self.inside |= {at for at in functions & self._census.returning if is_library or self._is_brief(at)}

    def _admitted(self, functions: Iterable[int], most: int = _MOST_FOR_CALLER, is_library: bool = False) -> set[int]:
        """Adds those that do not bring too much with them."""
        admitted = set()
        for function in sorted(set(functions) - self.left_out):
            if self._new_code({function}, most) is None:
                self.left_out.add(function)
            else:
                self._add({function}, is_library)
                admitted.add(function)
        return admitted

    def _add_dependents(self, functions: set[int], is_library: bool) -> set[int]:
        """What only the inside calls, and what it may call through a pointer, belong to it."""
        census, added, new = self._census, set[int](), functions
        while new:
            private = self._private(new & self.inside)
            self._add(private, is_library)
            pointed_to = {
                target
                for function in (new | private) & self.inside
                for target, is_through_data in census.pointees(function, _DATA_HOPS)
                if target not in self.members and (is_through_data or census.mentioned_by[target] <= self.members)
            }
            new = self._admitted(pointed_to, is_library=is_library)
            added |= private | new
        return added

    def _private(self, roots: set[int]) -> set[int]:
        census, found, pending = self._census, set[int](), list(roots)
        while pending:
            callees = census.callees[pending.pop()] - self.members - found - self.endings
            found |= callees
            pending += callees
        pending = list(found)
        while pending:
            function = pending.pop()
            if function in found and any(by not in found and by not in self.inside for by in census.callers[function]):
                found.remove(function)
                pending += census.callees[function] & found
        return found

    def _new_code(self, roots: set[int], most: int | None) -> set[int] | None:
        """What they reach that is not yet to be analysed, or None if that is more than `most` bytes."""
        found, pending, size = roots - self.reached, list(roots - self.reached), 0
        while pending:
            function = pending.pop()
            size += self._census.size(function)
            if most is not None and size > most:
                return None
            for callee in self._census.callees[function] - self.reached - found:
                if self._is_cut_off(callee):
                    self.endings.add(callee)
                else:
                    found.add(callee)
                    pending.append(callee)
        return found

    def _find_cut_off(self, function: int) -> bool:
        census, found, pending, size = self._census, {function}, [function], 0
        if not self._is_ending(function):
            return False
        while pending and size <= _MOST_FOR_ENDING:
            size += census.size(each := pending.pop())
            pending += census.callees[each] - found
            found |= census.callees[each]
        return size > _MOST_FOR_ENDING

    def _is_ending(self, function: int) -> bool:
        """Whether it reports a failure. A server's loop never returns either, but it loops."""
        census = self._census
        if function in census.returning or not census.ends_firmly(function):
            return False
        return census.looping.isdisjoint({function, *(census.callees[function] - census.returning)})

    def _is_brief(self, function: int) -> bool:
        """Whether neither it nor anything that it calls can wait for the outside world."""
        census, seen, pending = self._census, {function}, [function]
        while pending:
            each = pending.pop()
            if self._brief.get(each):
                continue
            if each in self._brief or self._may_wait(each):
                self._brief[function] = False
                return False
            callees = {callee for callee in census.callees[each] - seen if not self._is_ending(callee)}
            seen |= callees
            pending += callees
        self._brief |= dict.fromkeys(seen, True)
        return True

    def _may_wait(self, function: int) -> bool:
        census = self._census
        if function not in census.returning or function in census.calling_the_system:
            return True
        is_dispatcher = function in census.looping and function in census.calling_pointers
        return is_dispatcher or not all(map(libc.is_brief, census.imports[function]))

    def _find_dense(self, function: int) -> bool:
        counts = self._census.mnemonics(function)
        mixing = sum(count for name, count in counts.items() if _MIXING.fullmatch(name))
        return mixing >= max(_LEAST_MIXING, _MIXING_SHARE * counts.total())
