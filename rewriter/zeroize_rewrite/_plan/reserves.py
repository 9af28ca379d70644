"""How much stack each function reserves on entry, and which edges record their depth at run time instead."""

from dataclasses import dataclass, field, replace

from zeroize_analysis import libc
from zeroize_analysis.facts import MARK_STACK, CallSite, Function, Program
from zeroize_analysis.program.reach import CALLBACK, Assumptions, Reach, call_order

# How far a reserve may exceed the depth that every path reaches. With the tripwire below it this keeps a call
# within 8 KiB of what it really uses.
SLACK = 4608
# A function that calls through an open pointer keeps a record anyway, and its other deep calls are mostly error
# paths. Less than this puts marks on the hot paths of HMAC and the like; more makes short cipher calls wipe more.
DISPATCHER_SLACK = 1280
# What a path that ends in abort or a callback's exception may use without being reserved. An exception wipes more.
DYING_PATH = 2048


@dataclass(frozen=True, slots=True)
class Reserve:
    size: int
    below_marks: int  # needed below each marked write to rsp
    certain: int  # used on every path that returns
    is_tracked: bool
    allowances: frozenset[str]


@dataclass
class Reserves:
    functions: dict[int, Reserve] = field(default_factory=dict)
    cut_calls: set[int] = field(default_factory=set)  # calls that go through a stub that marks
    marked_on_entry: set[int] = field(default_factory=set)  # functions that mark when a pointer leads to them
    dying_calls: set[int] = field(default_factory=set)
    allowances: dict[str, int] = field(default_factory=dict)


def find_reserves(program: Program, assumptions: Assumptions, reach: dict[int, Reach]) -> Reserves:
    order = call_order(program)
    # A pointer to an import, or to a function that cannot be given a stub, is covered where it is called.
    unmarked = max(
        [assumptions.callback, *(min(assumptions.imports(name), SLACK) for name in program.escaping_imports)]
    )
    first = _Planner(program, assumptions, reach, unmarked).plan(order)
    pinned = max((first.functions[address].size for address in program.escaping & program.pinned.keys()), default=0)
    return first if pinned <= unmarked else _Planner(program, assumptions, reach, min(pinned, SLACK)).plan(order)


class _Planner:
    def __init__(self, program: Program, assumptions: Assumptions, reach: dict[int, Reach], unmarked: int) -> None:
        self.program, self.assumptions, self.reach, self.unmarked = program, assumptions, reach, unmarked
        self.result = Reserves()
        self.shared: dict[frozenset[str], frozenset[str]] = {}

    def plan(self, order: list[int]) -> Reserves:
        for address in order:
            reserve = self.result.functions[address] = self.reserve(self.program.functions[address])
            limit = self.unmarked if address in self.program.escaping else SLACK
            if address in self.program.taken and address not in self.program.pinned and reserve.size > limit:
                self.result.marked_on_entry.add(address)
        self.spread_allowances(order)
        return self.result

    def spread_allowances(self, order: list[int]) -> None:
        done, changed = self.result.functions, True
        while changed:
            changed = False
            for address in (address for address in order if address not in self.assumptions.depths):
                calls = (c for c in self.program.functions[address].calls if c.address not in self.result.dying_calls)
                own = done[address].allowances
                names = own.union(*{done[callee].allowances for call in calls for callee in call.functions})
                if names != own:
                    done[address], changed = (
                        replace(done[address], allowances=self.shared.setdefault(names, names)),
                        True,
                    )

    def reserve(self, function: Function) -> Reserve:
        address, done = function.address, self.result.functions
        if address in self.assumptions.depths:
            size = self.assumptions.depths[address]
            name = f"declared depth of {self.program.name(address)}"
            self.result.allowances[name] = size
            return Reserve(size, max(function.depth.floating, 0), size, bool(function.marked_writes), frozenset([name]))
        certain = function.certain_depth
        for call in function.calls:
            if call.on_every_path and call.route != "pointer" and call.functions and call.functions[0] in done:
                certain = max(certain, call.depth.fixed + done[call.functions[0]].certain)
        is_dispatcher = any(call.is_open and call.returns for call in function.calls)
        limit = min(
            certain + SLACK, max(certain, function.depth.fixed) + (DISPATCHER_SLACK if is_dispatcher else SLACK)
        )
        depth, is_tracked, names = function.depth, bool(function.marked_writes), set[str]()
        for call in function.calls:
            if self.is_dying(call):
                self.result.dying_calls.add(call.address)
                continue
            outside = self.assumptions.outside(call)
            self.result.allowances |= outside
            names.update(outside)
            outside |= {CALLBACK: self.unmarked} if call.is_open else {}
            size, marks = self.cost(call, max(outside.values(), default=0), limit)
            depth, is_tracked = depth.deepest(call.depth.plus(size)), is_tracked or marks
        return Reserve(depth.fixed, max(depth.floating, 0), min(certain, depth.fixed), is_tracked, frozenset(names))

    def is_dying(self, call: CallSite) -> bool:
        """Whether nothing but the end of the process, or a callback's exception, can come of a call."""
        if call.returns or any(libc.describe(name).unwinds for name in call.imports):
            return False
        done = self.result.functions
        return all(
            not self.reach[callee].unwinds
            or (not self.reach[callee].throws and callee in done and done[callee].size <= DYING_PATH)
            for callee in call.functions
        )

    def cost(self, call: CallSite, outside: int, limit: int) -> tuple[int, bool]:
        """The depth that the caller reserves for a call, and whether the call can reach a mark."""
        done, result = self.result.functions, self.result
        if call.route != "pointer":
            callee = done.get(call.functions[0]) if call.functions else Reserve(0, 0, 0, False, frozenset())
            if callee is not None and max(call.depth.fixed, call.depth.floating) + max(outside, callee.size) <= limit:
                return max(outside, callee.size), callee.is_tracked
            result.cut_calls.add(call.address)
            return MARK_STACK, True
        size, marks = outside, call.is_open
        for address in call.functions:
            if address not in done or address in result.marked_on_entry:
                result.marked_on_entry.add(address)
                size, marks = max(size, MARK_STACK), True
            else:
                size, marks = max(size, done[address].size), marks or done[address].is_tracked
        return size, marks
