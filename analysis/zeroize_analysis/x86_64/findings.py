"""What the walk of one function has found so far, and the frozen summary that is made from it at the end."""

from msgspec.structs import replace

from zeroize_analysis.facts import Function, Problem

from .calls import Calls
from .decode import ARGUMENTS, CALLEE_SAVED, IN_MMX, IN_X87, IN_XMM6_TO_15, NAMES, R8, R9, R11, RCX
from .effects import Effects
from .state import PathState
from .summary import ANY_EFFECTS, ANY_WRITES, SCRATCH, XMM6_TO_15, Callee, Summary
from .values import Incoming, Pointer, Vague


class Findings:
    def __init__(self, effects: Effects) -> None:
        self.effects = effects
        self.exit: PathState | None = None  # the join of the states at all returns
        self.returned: set[Pointer | None] = set()
        self.switches: set[int] = set()
        self.visited: set[int] = set()
        self.leaders: set[int] = set()
        self.labels: dict[int, set[int]] = {}  # by jump, the labels that it may lead to
        self.unreached: dict[int, set[int]] = {}  # by jump, the code that only it can lead to
        self.ruled_out: dict[int, int] = {}
        self.ends: set[int] = set()
        self.returns_at: set[int] = set()
        self.framed_jumps: set[int] = set()  # through a pointer, and too deep to be tail calls
        self.unrestored: Problem | None = None
        self.lost: Problem | None = None
        self.is_constant = True

    def is_on_every_path(self, site: int) -> bool:
        return self.exit is not None and bool(self.exit.passed & self.effects.stack.bit(site))

    def summary(self, entry: int, calls: Calls) -> Summary:
        effects, end, lost = self.effects, self.exit, self.lost
        preserved = frozenset(n for n in SCRATCH if end and end.registers[n] == Incoming(n))
        leaves_xmm6_to_15 = end is not None and not end.register_effects.computed & IN_XMM6_TO_15
        inputs = frozenset(effects.addresses.inputs.difference(ARGUMENTS))
        writes = effects.writes | ({XMM6_TO_15} if effects.written & IN_XMM6_TO_15 else set())
        function = Function(
            address=entry,
            depth=effects.stack.depth,
            certain_depth=end.reached if end else 0,
            calls=(),
            marked_writes=tuple(sorted(effects.stack.marks)),
            releases=tuple(sorted(effects.stack.releases)),
            returns_at=tuple(sorted(self.returns_at)),
            returns=end is not None or lost is not None,
            register_effects=end.register_effects if end and not lost else ANY_EFFECTS,
            preserved=frozenset(NAMES[number] for number in preserved),
            saves_xmm6_to_15=effects.saves_xmm6_to_15 or leaves_xmm6_to_15,
            saves_scratch={RCX, R8, R9} <= effects.pushed_scratch & preserved,
            foreign_convention=self.unrestored or min(effects.undefined_inputs.values(), default=None),
            inputs=frozenset(NAMES[number] for number in inputs),
            uses_x87=bool(effects.written & (IN_X87 | IN_MMX)),
            stack_arguments=effects.arguments.size,
            hidden_arguments=effects.arguments.hidden,
            indexes_frame=effects.arguments.indexed,
            needs_caller=effects.needs_caller,
            lost=lost,
            is_constant=self.is_constant and end is not None,
            writes_arguments=effects.arguments.are_written,
        )
        labels = frozenset[int]().union(*self.labels.values())
        as_callee = Callee(function.returns, rewrites_return=effects.rewrites_return, inputs=inputs)
        if end and not lost:
            as_callee = replace(
                as_callee,
                register_effects=end.register_effects,
                preserved=preserved,
                saves_xmm6_to_15=effects.saves_xmm6_to_15,
                unrestored=frozenset(n for n in CALLEE_SAVED if end.registers[n] != Incoming(n)) - effects.saved,
            )
        return Summary(
            function=function,
            as_callee=as_callee,
            transfers={
                at: replace(each, on_every_path=self.is_on_every_path(at), labels=self._labels_of(at))
                for at, each in calls.transfers.items()
            },
            callees=frozenset(calls.asked),
            returning_callees=frozenset(calls.returning_callees),
            writes=ANY_WRITES if writes >= ANY_WRITES else ANY_WRITES & writes,
            uses=effects.addresses.frozen(),
            returned=frozenset(self.returned),
            switches=frozenset(self.switches),
            instructions=frozenset(self.visited),
            joins=frozenset(self.leaders),
            labels=labels,
            parts=labels & effects.targets.starts - {entry},
            framed_jumps=frozenset(self.framed_jumps),
            ruled_out=self.ruled_out,
            reads_through=effects.arguments.reads_through,
            ends=frozenset(self.ends),
            reads_r11=effects.only_input_in(R11),
            is_plausible=self._is_plausible(calls),
        )

    def _labels_of(self, jump: int) -> frozenset[int]:
        return frozenset((*self.labels.get(jump, ()), *self.unreached.get(jump, ())))

    def _is_plausible(self, calls: Calls) -> bool:
        if self.lost or self.effects.looks_like_data:
            return False
        if self.exit is None:
            return bool(calls.transfers)
        return all(self.exit.registers[n] in (Incoming(n), Vague.RELOADED) for n in CALLEE_SAVED)
