"""Chooses the functions that make up a partial boundary: the crypto code, and those that hand it keys."""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

from zeroize_analysis import libc
from zeroize_analysis.program.cross_references import CrossReferences

from zeroize_rewrite._core.knowledge.library import Knowledge
from zeroize_rewrite._core.knowledge.signs import functions_with_signs
from zeroize_rewrite._reports.text import some

_MOST_FOR_CRYPTO = 1 << 20  # a function that brings more code than this with it is the program, not its crypto
# A callee that leads to more code than this gets an allowance instead of an analysis:
_MOST_BESIDE_CRYPTO = 16 << 10  # where its caller only hands keys on
_MOST_FOR_ENDING = 4 << 10  # where it never returns; a panic or an assertion may lead to half of a program
_CALLER_LEVELS = 3  # of callers that may wait
_DATA_HOPS = 4  # from a function, through tables of tables, to another
_NEAR = 32 << 10  # a linker keeps a library's code together
_LARGE_LIBRARY = 200  # functions known by name; one that lies among so many may be the library's own
# Field arithmetic and some permutations have no constants. They are dense in these, and lie near code that has some.
_MIXING = re.compile(r"v?p?xor.*|ro[lr]x?|sh[lr]d|mulx?|ad[co]x?|sbb|v?pmuludq|v?ps[lr]l[dq]|vpro[lr].*|vpmadd52.*")
_LEAST_MIXING, _MIXING_SHARE = 40, 0.15


@dataclass(frozen=True)
class Selection:
    members: frozenset[int]
    # Their calls to each other need no wipe. The others may run for long, so what they call wipes for itself.
    inside: frozenset[int] = frozenset()
    named: frozenset[int] = frozenset()  # by the user
    of_libraries: frozenset[int] = frozenset()  # that a profile knows
    callers: frozenset[int] = frozenset()  # members that only hand keys on
    left_out: frozenset[int] = frozenset()  # they would be members, but bring too much code
    # Functions that members call and that are not analysed: those that never return, and the others.
    endings: frozenset[int] = frozenset()
    beside: frozenset[int] = frozenset()
    found_by: tuple[str, ...] = ()


def select_everything(xrefs: CrossReferences, named: Collection[int]) -> Selection:
    return Selection(frozenset(xrefs.functions.union(named)), named=frozenset(named), found_by=("the whole file",))


def select_crypto(
    xrefs: CrossReferences, knowledge: Knowledge, named: Collection[int], every_function: bool
) -> Selection:
    selector, found_by = _Selector(xrefs), []
    if libraries := knowledge.embedded_functions():
        selector.add_libraries(xrefs.functions & set[int]().union(*libraries.values()))
        found_by.append(f"the names of {some(libraries)}")
    of_libraries = frozenset(selector.members)
    signs = {at: names for at, names in functions_with_signs(xrefs).items() if at not in selector.members}
    if signs:
        selector.add_signs(signs.keys())
        found_by.append(f"signs of {some(sorted(set[str]().union(*signs.values())))}")
    selector.add_callers()
    if named:
        selector.add_named(named)
        found_by.append("--entry")
    selector.add_jump_targets()
    members = frozenset(selector.reached if every_function else selector.members)
    return Selection(
        members=members,
        inside=frozenset(() if every_function else selector.inside.difference(named)),
        named=frozenset(named),
        of_libraries=of_libraries,
        callers=frozenset(selector.callers.difference(named)),
        left_out=frozenset(selector.left_out - members),
        endings=frozenset(selector.endings - selector.reached),
        beside=frozenset(selector.beside - selector.reached),
        found_by=tuple(found_by),
    )


class _Selector:
    def __init__(self, xrefs: CrossReferences) -> None:
        self._xrefs, self._ordered = xrefs, sorted(xrefs.functions)
        self.members: set[int] = set()
        self.inside: set[int] = set()
        self.callers: set[int] = set()
        self.left_out: set[int] = set()
        self.endings: set[int] = set()
        self.beside: set[int] = set()
        self.reached: set[int] = set()  # all that must be analysed
        self._crypto: set[int] = set()  # the members whose callers are taken to hand them keys
        self._is_cut_off, self._is_dense = cache(self._find_cut_off), cache(self._find_dense)
        self._non_blocking: dict[int, bool] = {}

    def add_libraries(self, functions: set[int]) -> None:
        """A library's own calls count as inside, as they do when it is a file of its own."""
        gaps = pairwise(sorted(functions)) if len(functions) >= _LARGE_LIBRARY else ()
        among = {at for low, high in gaps if high - low <= _NEAR for at in self._between(low, high)}
        landmarks = sorted(functions)

        # A library in C has no such names, and one in C++ or Rust is known by all of its own.
        mangled = {s.value for s in self._xrefs.image.local_symbols if s.name.startswith(("_Z", "_R"))}

        def is_near(address: int) -> bool:
            return address not in mangled and bisect_left(landmarks, address - _NEAR) < bisect_left(
                landmarks, address + _NEAR
            )

        new = functions
        while new:
            self._add(new, self._new_code(new) or set(), is_library=True)
            new = self._add_dependents(new, is_near, is_library=True) | new
            self._crypto |= new
            # A program's own code lies among it too, where the linker sorts start-up code and rare paths apart.
            callers = {caller for each in new for caller in self._xrefs.callers[each] & among} - self.members
            new = {
                at for at in callers if self._cannot_block(at) or not self.inside.isdisjoint(self._xrefs.callers[at])
            }

    def add_signs(self, functions: Iterable[int]) -> None:
        """Nothing says where such a library ends, so its functions are looked for around those that have the signs."""
        found, home = self._admitted(functions), set[int]()
        pending = sorted(found)
        while pending:
            start = pending.pop()
            near = set(self._between(start - _NEAR, start + self._xrefs.size(start) + _NEAR)) - home
            dense = self._admitted(filter(self._is_dense, near - self.members))
            home, found = home | near, found | dense
            pending += sorted(dense)
        self._add_dependents(found, home.__contains__)
        self._crypto |= found
        # Goes up through all callers that cannot block, and through a few levels of those that can.
        for _ in range(_CALLER_LEVELS):
            waiting = set[int]()
            while found:
                above = self._add_as_callers(home.intersection(by for each in found for by in self._users(each)))
                found = set(filter(self._cannot_block, above))
                waiting |= above - found
                self.inside |= found
                self.callers -= found
                self._crypto |= found
                self._add_dependents(found, home.__contains__)
            found = waiting

    def add_callers(self) -> None:
        self._add_as_callers({caller for each in self._crypto for caller in self._xrefs.callers[each]})

    def add_named(self, functions: Collection[int]) -> None:
        """All that they call is analysed, also where it was passed over for the sake of another member."""
        earlier, self.reached = self.reached, set()
        self._add(set(functions), (self._new_code(set(functions)) or set()) | earlier)

    def add_jump_targets(self) -> None:
        """A function that is no more than a jump has no room for an entry patch, so its target is wrapped instead."""
        xrefs, new = self._xrefs, set(self.members)
        while new := {to for at in new if xrefs.is_thunk(at) for to in xrefs.callees[at]} - self.members:
            new = self._add_as_callers(new & self.beside) | self._admitted(new - self.beside)

    def _between(self, low: int, high: int) -> list[int]:
        return self._ordered[bisect_left(self._ordered, low) : bisect_left(self._ordered, high)]

    def _users(self, function: int) -> Iterator[int]:
        xrefs = self._xrefs
        yield from xrefs.callers[function]
        for holder, is_through_data in xrefs.holders(function, _DATA_HOPS):
            if is_through_data and (holder in xrefs.calling_pointers or holder in xrefs.jumping_to_pointers):
                yield holder

    def _add(self, functions: set[int], code: set[int], is_library: bool = False) -> None:
        self.members |= functions
        self.reached |= code
        self.inside |= {at for at in functions & self._xrefs.returning if is_library or self._cannot_block(at)}

    def _admitted(self, functions: Iterable[int], is_library: bool = False) -> set[int]:
        """Adds the functions that do not bring too much other code with them."""
        admitted = set()
        for function in sorted(set(functions) - self.left_out):
            code = self._new_code({function}, _MOST_FOR_CRYPTO)
            if code is None:
                self.left_out.add(function)
            else:
                self._add({function}, code, is_library)
                admitted.add(function)
        return admitted

    def _add_as_callers(self, functions: set[int]) -> set[int]:
        """Adds functions that only hand keys on. Each wipes its own frame. Only its small callees are analysed."""
        xrefs = self._xrefs
        added = (functions & xrefs.functions & xrefs.returning) - self.members - self.left_out
        if xrefs.is_described:  # among compiled code, a function without an FDE is a JIT's or an interpreter's
            added = set(filter(xrefs.targets.frames.at, added))
        self.members |= added
        self.callers |= added
        callees = {callee for function in added - self.reached for callee in xrefs.callees[function]}
        self.reached |= added
        for callee in sorted(callees - self.beside):
            if self._is_cut_off(callee):
                self.endings.add(callee)
            elif (code := self._new_code({callee}, _MOST_BESIDE_CRYPTO)) is not None:
                self.reached |= code
            elif self._leaves_the_file(callee):
                self.beside.add(callee)
            else:  # under -fipa-ra its callers' callers may know which registers it writes
                self.reached |= self._new_code({callee}) or set()
        return added

    def _add_dependents(
        self, functions: set[int], may_belong: Callable[[int], bool], is_library: bool = False
    ) -> set[int]:
        """What only the inside calls, and what it may call through a pointer, belong to it."""
        xrefs, added, new = self._xrefs, set[int](), functions
        while new:
            private = self._private(new & self.inside)
            self._add(private, set(), is_library)
            pointed_to = {
                target
                for function in (new | private) & self.inside
                for target, is_through_data in xrefs.pointees(function, _DATA_HOPS)
                if target not in self.members and (is_through_data or xrefs.mentioned_by[target] <= self.members)
            }
            new = self._admitted(filter(may_belong, pointed_to), is_library)
            added |= private | new
        return added

    def _private(self, roots: set[int]) -> set[int]:
        xrefs, found, pending = self._xrefs, set[int](), list(roots)
        while pending:
            callees = (xrefs.callees[pending.pop()] & self.reached) - self.members - found
            found |= callees
            pending += callees
        pending = list(found)
        while pending:
            function = pending.pop()
            if function in found and any(by not in found and by not in self.inside for by in xrefs.callers[function]):
                found.remove(function)
                pending += xrefs.callees[function] & found
        return found

    def _new_code(self, roots: set[int], most: int | None = None) -> set[int] | None:
        """What they reach that is not yet to be analysed, or None if that is more than `most` bytes."""
        found, pending, size = roots - self.reached, sorted(roots - self.reached), 0
        while pending:
            function = pending.pop()
            size += self._xrefs.size(function)
            if most is not None and size > most:
                return None
            for callee in self._xrefs.callees[function] - self.reached - found:
                if self._is_cut_off(callee):
                    self.endings.add(callee)
                else:
                    found.add(callee)
                    pending.append(callee)
        return found

    def _below(self, function: int) -> Iterator[int]:
        """The function and all that it calls, nearest first."""
        found, order = {function}, [function]
        for each in order:
            yield each
            order += sorted(self._xrefs.callees[each] - found)
            found |= self._xrefs.callees[each]

    def _leaves_the_file(self, function: int) -> bool:
        xrefs = self._xrefs
        return any(
            each in xrefs.calling_pointers or any(libc.describe(name).returns for name in xrefs.imports[each])
            for each in self._below(function)
        )

    def _find_cut_off(self, function: int) -> bool:
        sizes = accumulate(map(self._xrefs.size, self._below(function)))
        return self._is_ending(function) and any(size > _MOST_FOR_ENDING for size in sizes)

    def _is_ending(self, function: int) -> bool:
        """Whether it reports a failure. A server's loop never returns either, but it loops."""
        xrefs = self._xrefs
        if function in xrefs.returning or not xrefs.cannot_fall_through(function):
            return False
        return xrefs.looping.isdisjoint({function, *(xrefs.callees[function] - xrefs.returning)})

    def _cannot_block(self, function: int) -> bool:
        """Whether neither it nor anything that it calls can wait for the outside world."""
        xrefs, seen, pending = self._xrefs, {function}, [function]
        while pending:
            each = pending.pop()
            if self._non_blocking.get(each):
                continue
            if each in self._non_blocking or self._may_wait(each):
                self._non_blocking[function] = False
                return False
            callees = {callee for callee in xrefs.callees[each] - seen if not self._is_ending(callee)}
            seen |= callees
            pending += callees
        self._non_blocking |= dict.fromkeys(seen, True)
        return True

    def _may_wait(self, function: int) -> bool:
        xrefs = self._xrefs
        if function not in xrefs.returning or function in xrefs.calling_the_system:
            return True
        is_dispatcher = function in xrefs.looping and function in xrefs.calling_pointers
        return is_dispatcher or not all(map(libc.cannot_block, xrefs.imports[function]))

    def _find_dense(self, function: int) -> bool:
        counts = self._xrefs.mnemonics(function)
        mixing = sum(count for name, count in counts.items() if _MIXING.fullmatch(name))
        return mixing >= max(_LEAST_MIXING, _MIXING_SHARE * counts.total())
