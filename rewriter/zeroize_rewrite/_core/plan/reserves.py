"""Decides how much stack each function reserves on entry, and which calls pass a mark instead.

Functions are planned callees first. A function reserves the depth of all that it can reach without passing a mark. A
call gets a mark if it closes a cycle, or if reserving for it would waste more than the budget's slack on other paths.
An open pointer is one whose targets the analysis could not list, so it may lead to any function or to a callback.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from zeroize_analysis import libc
from zeroize_analysis.facts import MARK_STACK, NOWHERE, CallSite, Depth, Function, Problem, Program
from zeroize_analysis.program.reach import CALLBACK, Assumptions, Reach, call_order

from .budget import MOST_UNMARKED, Budget

# What a path that ends in abort or a callback's exception may use without being reserved. An exception wipes more.
DYING_PATH = 2048
# A function that this many places may call is an allocator or reports errors. The first is shallow. The second is
# seldom called, so beyond this depth it gets a mark instead of making every caller's wipe longer. glibc's allocator is
# allowed 1,700 bytes.
_POPULAR, COLD_SLACK = 100, 1920


@dataclass(frozen=True, slots=True)
class Reserve:
    size: int
    below_marks: int  # needed below each marked write to rsp
    certain: int  # used on every path that returns
    # The fields below cover all that the function can call.
    is_tracked: bool  # a mark or a sweep may run
    allowances: frozenset[str]
    unused: int  # the most that is reserved and may not be used

    @property
    def spare(self) -> int:
        """The most of the function's own reserve that may go unused, apart from what the marks below it add."""
        return max(self.size - self.certain, self.below_marks)


@dataclass(frozen=True)
class Marking:
    """Where marks can go, and where they must."""

    on_call: Callable[[CallSite], bool] = lambda call: True
    unmarkable: Collection[int] = ()  # functions that cannot mark when a pointer leads to them
    required: Collection[int] = ()  # functions that must mark when a pointer leads to them
    frameless: Collection[int] = ()
    lazily_bound: Collection[int] = ()  # frameless functions that the loader may enter after it has bound them
    forwarding: Collection[int] = ()  # functions whose callers reserve for the callback that may take their place
    entering_calls: Collection[int] = ()  # calls that enter a trampoline, which wipes or marks for itself
    is_of_group: Callable[[str], bool] = lambda name: False  # an import that may mark for the enclosing call
    always_used: Callable[[str], int] = lambda name: 0  # by an import
    sweeping: Callable[["Reserves"], set[int]] = lambda reserves: set()


@dataclass
class Reserves:
    unmarked: int  # what a call through an open pointer reserves
    functions: dict[int, Reserve] = field(default_factory=dict)
    marked_calls: set[int] = field(default_factory=set)  # calls that go through a stub that marks
    marked_on_entry: set[int] = field(default_factory=set)  # functions that mark when a pointer leads to them
    sweeping: set[int] = field(default_factory=set)  # frameless functions that their callers reserve nothing for
    dying_calls: set[int] = field(default_factory=set)  # calls that never come back, so nothing is reserved for them
    allowances: dict[str, int] = field(default_factory=dict)
    unbounded: dict[int, Problem] = field(default_factory=dict)  # by function: a cycle that no mark can go on
    clamped: set[int] = field(default_factory=set)  # functions that reserve less than they need, for a hard limit


def find_reserves(
    program: Program,
    assumptions: Assumptions,
    reach: Mapping[int, Reach],
    budget: Budget | None = None,
    marking: Marking | None = None,
) -> Reserves:
    budget, marking, order = budget or Budget(), marking or Marking(), call_order(program)

    def plan(unmarked: int) -> Reserves:
        return _Planner(program, assumptions, reach, budget, marking, budget.allow(unmarked)).plan(order)

    # A pointer to an import, or to a function that cannot mark, is covered where it is called.
    imports = (min(assumptions.imports(name), MOST_UNMARKED) for name in program.escaping_imports)
    first = plan(max([assumptions.callback, *imports]))
    unmarkable = (address for address in program.escaping if address in program.pinned or address in marking.unmarkable)
    needed = min(max((first.functions[address].size for address in unmarkable), default=0), MOST_UNMARKED)
    return first if needed <= first.unmarked else plan(needed)


class _Planner:
    def __init__(
        self,
        program: Program,
        assumptions: Assumptions,
        reach: Mapping[int, Reach],
        budget: Budget,
        marking: Marking,
        unmarked: int,
    ) -> None:
        self.program, self.assumptions, self.reach = program, assumptions, reach
        self.budget, self.marking = budget, marking
        self.result = Reserves(unmarked)
        self.call_counts = Counter(
            at for each in program.functions.values() for call in each.calls for at in call.functions
        )
        self.marking_soon: set[int] = set()  # the functions that can reach a mark by unmarked calls

    def plan(self, order: list[int]) -> Reserves:
        result = self.result
        for address in order:
            reserve = result.functions[address] = self.reserve(self.program.functions[address])
            self.note_marks(self.program.functions[address])
            is_deep = reserve.size > result.unmarked
            if (
                (is_deep and address in self.program.escaping) or address in self.marking.required
            ) and self.can_mark_entry(address):
                result.marked_on_entry.add(address)
        result.sweeping = self.marking.sweeping(result)
        self.spread(order)
        return result

    def note_marks(self, function: Function) -> None:
        unmarked_calls = (call for call in function.calls if call.address not in self.result.marked_calls)
        callees = {callee for call in unmarked_calls for callee in call.functions}
        if self.marks(function) or not self.marking_soon.isdisjoint(callees):
            self.marking_soon.add(function.address)

    def can_mark_entry(self, address: int) -> bool:
        program = self.program
        return address in program.taken and address not in program.pinned and address not in self.marking.unmarkable

    def reserve(self, function: Function) -> Reserve:
        address, result, budget = function.address, self.result, self.budget
        if address in self.assumptions.depths:
            size, name = self.assumptions.depths[address], f"declared depth of {self.program.name(address)}"
            result.allowances[name] = size
            return Reserve(size, 0, size, False, frozenset([name]), 0)
        certain = max([function.certain_depth, *map(self.certain_depth, function.calls)])
        limit = certain + budget.spare
        depth, names, unused = function.depth, set[str](), 0
        if function.marked_writes or any(call.is_tail and call.route != "direct" for call in function.calls):
            depth = depth.plus(MARK_STACK)  # a detour works below the red zone
        if address in self.marking.lazily_bound:  # there may be no frame above it to wipe what the loader saved
            depth = depth.deepest(Depth(libc.LAZY_BINDING_ALLOWANCE, libc.LAZY_BINDING_ALLOWANCE, NOWHERE))
        for call in function.calls:
            if self.is_dying(call):
                result.dying_calls.add(call.address)
                continue
            allowed = self.assumptions.outside(call)
            result.allowances |= allowed
            names.update(allowed)
            outside = self.outside(call)
            most = call.depth.fixed + COLD_SLACK + budget.widening if self.is_cold(call) else limit
            depth = depth.deepest(call.depth.plus(self.cost(function, call, outside, min(most, limit))))
            if call.address in result.marked_calls:
                unused = max(unused, outside)
        certain = min(certain, depth.fixed)
        spare, floating = depth.fixed - certain, max(depth.floating, 0)
        if budget.allow(max(spare, floating)) < max(spare, floating):
            result.clamped.add(address)
        spare, floating = budget.allow(spare), budget.allow(floating)
        return Reserve(certain + spare, floating, certain, False, frozenset(names), max(unused, spare, floating))

    def is_cold(self, call: CallSite) -> bool:
        is_popular = any(self.call_counts[at] >= _POPULAR and at in self.marking_soon for at in call.functions)
        return is_popular and call.route != "pointer" and not call.on_every_path

    def outside(self, call: CallSite) -> int:
        allowed = self.assumptions.outside(call) | ({CALLBACK: self.result.unmarked} if call.is_open else {})
        return self.budget.allow(max(allowed.values(), default=0))

    def certain_depth(self, call: CallSite) -> int:
        done = self.result.functions
        if call.address in self.marking.entering_calls:
            return 0
        if not call.on_every_path or call.is_open or not all(at in done for at in call.functions):
            return 0
        imports = [*map(self.marking.always_used, call.imports)]
        if 0 in imports:
            return 0
        return call.depth.fixed + min([*imports, *(done[callee].certain for callee in call.functions)])

    def is_dying(self, call: CallSite) -> bool:
        """Whether nothing but the end of the process, or a callback's exception, can come of a call."""
        imports = map(libc.describe, call.imports)
        if call.returns or any(facts.unwinds or facts.jumps_back for facts in imports):
            return False
        done = self.result.functions
        return all(
            not self.reach[callee].unwinds
            or (not self.reach[callee].throws and callee in done and done[callee].size <= DYING_PATH)
            for callee in call.functions
        )

    def cost(self, caller: Function, call: CallSite, outside: int, limit: int) -> int:
        """The depth that the caller reserves for a call. Where that would pass the limit, the call gets a mark."""
        done, result = self.result.functions, self.result
        if call.address in self.marking.entering_calls:
            return MARK_STACK
        room = min(limit - call.depth.fixed, self.budget.spare - call.depth.floating)
        # A frameless caller may have no tracked frame above it. One mark then makes a frame for all that follows.
        may_mark = not self.marking_soon.isdisjoint(call.functions) or any(map(self.marking.is_of_group, call.imports))
        wants_frame = caller.address in self.marking.frameless and may_mark
        if call.route != "pointer":
            sizes = [done[callee].size if callee in done else None for callee in call.functions]
            size = max([outside, *filter(None, sizes)])
            if (None in sizes or wants_frame or size > max(room, MARK_STACK)) and self.marking.on_call(call):
                result.marked_calls.add(call.address)
                return max(map(self.beside_mark, call.functions), default=MARK_STACK)
            if None in sizes:
                result.unbounded[caller.address] = Problem("recursion with no room for a mark", call.address)
            return size
        size = outside
        for callee in call.functions:
            is_deep = callee not in done or wants_frame or done[callee].size > max(room, outside, MARK_STACK)
            if callee in result.marked_on_entry or (is_deep and self.can_mark_entry(callee)):
                result.marked_on_entry.add(callee)
                size = max(size, self.beside_mark(callee))
            elif callee in done:
                size = max(size, done[callee].size)
            else:
                result.unbounded[caller.address] = Problem("recursion with no room for a mark", call.address)
        return size

    def beside_mark(self, callee: int) -> int:
        """What the caller itself reserves for a call that is marked."""
        return self.result.unmarked if callee in self.marking.forwarding else MARK_STACK

    def spread(self, order: list[int]) -> None:
        """Spreads allowances, unused stack and the need for tracking from callees to callers, until nothing changes."""
        result, functions, shared = self.result, self.program.functions, dict[frozenset[str], frozenset[str]]()
        done, changed = result.functions, True
        calls = {at: [call for call in functions[at].calls if call.address not in result.dying_calls] for at in order}
        called = {at: {callee for call in calls[at] for callee in call.functions} for at in order}
        with_open_calls = {at for at in order if any(call.is_open for call in calls[at])}
        with_marks = {at for at in order if self.marks(functions[at])}
        while changed:
            changed = False
            anywhere = max((done[address].unused for address in result.marked_on_entry), default=0)
            for address in order:
                old, callees = done[address], [done[callee] for callee in called[address]]
                names, unused = old.allowances, max([old.unused, *(callee.unused for callee in callees)])
                if address not in self.assumptions.depths:
                    names = names.union(*{callee.allowances for callee in callees})
                if address in with_open_calls:
                    unused = max(unused, anywhere)
                is_tracked = old.is_tracked or address in with_marks or any(callee.is_tracked for callee in callees)
                if (names, unused, is_tracked) != (old.allowances, old.unused, old.is_tracked):
                    names, changed = shared.setdefault(names, names), True
                    done[address] = replace(old, allowances=names, unused=unused, is_tracked=is_tracked)

    def marks(self, function: Function) -> bool:
        result = self.result
        if function.address in result.sweeping:
            return True
        if function.marked_writes and function.address not in self.assumptions.depths:
            return True
        return any(
            call.is_open
            or call.address in result.marked_calls
            or not libc.SETJMPS.isdisjoint(call.imports)  # a coroutine is noted in the frame
            or any(map(self.marking.is_of_group, call.imports))
            or (call.is_tail and call.address in self.marking.entering_calls)
            or (call.route == "pointer" and not result.marked_on_entry.isdisjoint(call.functions))
            for call in function.calls
            if call.address not in result.dying_calls
        )
