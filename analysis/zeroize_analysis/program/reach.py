"""What is true of a function because of anything that it can call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.facts import CallSite, Function, Problem, Program

from .graph import callees_first, components, graph_of

CALLBACK = "callback"
LAZY_BINDING = "lazy binding"


@dataclass(frozen=True)
class Assumptions:
    """The depths that are assumed for code that is not walked."""

    imports: Callable[[str], int] = lambda name: libc.describe(name).allowance
    callback: int = libc.CALLBACK_ALLOWANCE
    depths: Mapping[int, int] = field(default_factory=dict)  # functions whose depth the user gives

    def outside(self, call: CallSite) -> dict[str, int]:
        """The allowances for the code outside this file that a call can reach."""
        found = {name: self.imports(name) for name in (libc.converting(each, call.floats) for each in call.imports)}
        if call.is_lazy:
            found[LAZY_BINDING] = libc.LAZY_BINDING_ALLOWANCE
        if call.is_open:
            found[CALLBACK] = self.callback
        return {name: size for name, size in found.items() if size}


class Reach(NamedTuple):
    lost: Problem | None
    unwinds: bool  # an exception may pass through it
    throws: bool  # one may start in an import, or an import such as longjmp may jump back past it
    can_block: bool  # in an import, where its thread may be cancelled
    uses_x87: bool
    # Arguments and the return address pass on only through tail calls.
    stack_arguments: int
    hidden_arguments: Problem | None
    indexes_frame: Problem | None
    needs_caller: Problem | None
    is_constant: bool


def call_order(program: Program) -> list[int]:
    return callees_first(sorted(program.functions), lambda address: program.functions[address].callees)


def find_reach(program: Program, assumptions: Assumptions) -> dict[int, Reach]:
    reach: dict[int, Reach] = {}
    graph = graph_of(program.functions, lambda address: program.functions[address].callees)

    imports = {name for function in program.functions.values() for call in function.calls for name in call.imports}
    has_setjmp = not imports.isdisjoint(libc.SETJMPS)

    def of_function(address: int, component: set[int]) -> Reach:
        function = program.functions[address]
        found = _reach(function, reach, has_setjmp)
        if address in assumptions.depths:
            return found._replace(lost=None, uses_x87=True)
        return found._replace(lost=_unmarked_recursion(program, function, component) or found.lost)

    for component in components(graph):
        pending = component
        while pending:
            # A round sees only the rounds before it, so the reason that a function gets is the nearest in its cycle.
            found = {address: of_function(address, component) for address in pending}
            changed = {address: new for address, new in found.items() if _differs(reach.get(address), new)}
            reach |= changed
            pending = component & {caller for address in changed for caller in graph.predecessors(address)}
    return reach


def _differs(old: Reach | None, new: Reach) -> bool:
    """Whether a fact has changed. A new reason for the same fact does not count."""
    return old is None or [*map(bool, old), old.stack_arguments] != [*map(bool, new), new.stack_arguments]


def _unmarked_recursion(program: Program, function: Function, component: set[int]) -> Problem | None:
    """A cycle through a pointer is tracked by redirecting the pointer, which needs every place that takes it."""
    for call in function.calls:
        cyclic = component.intersection(call.functions) if call.route == "pointer" else ()
        if any(callee in program.pinned or callee not in program.taken for callee in cyclic):
            return Problem("recursion through an address that is computed", call.address)
    return None


def _reach(function: Function, known: Mapping[int, Reach], has_setjmp: bool) -> Reach:
    """Where the library has a setjmp, any code behind a pointer may jump back to it."""
    lost, unwinds, throws, x87 = function.lost, False, False, function.uses_x87
    can_block = False
    arguments, needs_caller, is_constant = function.stack_arguments, function.needs_caller, function.is_constant
    hidden, indexes = function.hidden_arguments or function.lost, function.indexes_frame
    for call in function.calls:
        callees = [known[callee] for callee in call.functions if callee in known]
        imports = [libc.describe(name) for name in call.imports]
        is_foreign = call.is_open or not all(facts.is_plain for facts in imports)
        lost = lost or next((callee.lost for callee in callees if callee.lost), None)
        throws |= any(callee.throws for callee in callees) or any(f.unwinds or f.jumps_back for f in imports)
        throws |= has_setjmp and call.is_open
        unwinds |= throws or call.is_open or any(callee.unwinds for callee in callees)
        can_block |= not all(map(libc.cannot_block, call.imports)) or any(callee.can_block for callee in callees)
        x87 |= call.returns and (is_foreign or any(callee.uses_x87 for callee in callees))
        # Behind a slot the callee may be interposed, but then it is the interposer that leaves something.
        is_constant &= len(callees) == 1 and callees[0].is_constant and not call.is_lazy
        if not call.is_tail:
            continue
        if call.is_open or (not call.fits_registers and any(facts.has_stack_arguments for facts in imports)):
            hidden = hidden or Problem("it jumps on to code whose arguments are unknown", call.address)
        for name in (name for name in call.imports if libc.describe(name).needs_caller):
            needs_caller = needs_caller or Problem(f"it jumps on to {name}, which must see the caller", call.address)
        for callee in callees:
            arguments, indexes = max(arguments, callee.stack_arguments), indexes or callee.indexes_frame
            hidden, needs_caller = hidden or callee.hidden_arguments, needs_caller or callee.needs_caller
    return Reach(lost, unwinds, throws, can_block, x87, arguments, hidden, indexes, needs_caller, is_constant)
