"""Adds to a program the edges, returns and reads of stack arguments that only angr found."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from zeroize_analysis.facts import NOWHERE, CallSite, Depth, Function, Problem, Program
from zeroize_analysis.program.graph import graph_of, reachable
from zeroize_analysis.x86_64.formats import format_position
from zeroize_analysis.x86_64.summary import ANY_EFFECTS

from .frames import CallEdge, SecondFrame
from .run import SecondOpinion


class Adoption(NamedTuple):
    function: int
    what: Problem


def adopt(
    program: Program, opinion: SecondOpinion, declared: Collection[int] = ()
) -> tuple[Program, tuple[Adoption, ...]]:
    """Gives the amended program and a list of the additions. The user's `declared` functions are left alone."""
    functions, adopted = dict(program.functions), list[Adoption]()
    instructions, leaders = set(program.instructions), set(program.leaders)
    for address, function in program.functions.items():
        if function.lost or address in declared:
            continue
        frame = opinion.frames[address]
        edges, returns = _missed_edges(program, function, frame), _missed_returns(function, frame)
        if frame.arguments.size > function.stack_arguments and not function.hidden_arguments:
            read = Problem("a read of its stack arguments", frame.arguments.site)
            function = functions[address] = replace(function, hidden_arguments=read)
            adopted.append(Adoption(address, read))
        if not edges and not returns:
            continue
        adopted += (Adoption(address, _in_words(program, edge)) for edge in edges)
        adopted += (Adoption(address, problem) for problem in returns)
        function = _with_returns(function, frame)
        for edge in edges:
            function = _with_edge(program, function, edge, frame)
        if unseen := frame.instructions - program.instructions:
            instructions |= unseen
            leaders |= frame.leaders
            hidden = function.hidden_arguments or Problem("only angr finds some of its code", min(unseen))
            function = replace(function, hidden_arguments=hidden, uses_x87=True)
        functions[address] = function
    if not adopted:
        return program, ()
    # What a function leaves in the result registers was worked out without these paths.
    graph = graph_of(functions, lambda address: functions[address].callees)
    for address in reachable(graph.reverse(copy=False), {each.function for each in adopted}):
        functions[address] = replace(functions[address], register_effects=ANY_EFFECTS, is_constant=False)
    amended = replace(program, functions=functions, instructions=frozenset(instructions), leaders=frozenset(leaders))
    return amended, tuple(adopted)


def _missed_edges(program: Program, function: Function, frame: SecondFrame) -> list[CallEdge]:
    calls = {call.address: call for call in function.calls}
    return [edge for edge in frame.edges if edge.site not in calls or not _has(program, calls[edge.site], edge)]


def _has(program: Program, call: CallSite, edge: CallEdge) -> bool:
    if edge.target is None or edge.target in call.functions or edge.target in call.imports:
        return True
    if edge.is_named:
        return False
    # What angr reads from a pointer may be data, or a PLT entry, which the first walk looks through.
    return edge.target not in program.functions or (call.is_open and edge.target in program.escaping)


def _missed_returns(function: Function, frame: SecondFrame) -> list[Problem]:
    found = [Problem("a return", site) for site in sorted(frame.returns_at.difference(function.returns_at))]
    if frame.has_open_end and not function.returns:
        found.append(Problem("a path that may return", function.address))
    return found + [Problem("a way back from a call", call.address) for call in _wrongly_non_returning(function, frame)]


def _wrongly_non_returning(function: Function, frame: SecondFrame) -> list[CallSite]:
    """The calls that the first walk takes never to return, and the second does not."""
    returning = {edge.site for edge in frame.edges if edge.is_named} - frame.ending_calls
    return [call for call in function.calls if not call.returns and call.address in returning]


def _in_words(program: Program, edge: CallEdge) -> Problem:
    callee = program.name(edge.target) if isinstance(edge.target, int) else edge.target or "a pointer's target"
    return Problem(f"a {'jump' if edge.is_tail else 'call'} to {callee}", edge.site)


def _with_returns(function: Function, frame: SecondFrame) -> Function:
    resumed = _wrongly_non_returning(function, frame)
    return replace(
        function,
        calls=tuple(replace(call, returns=True) if call in resumed else call for call in function.calls),
        returns_at=tuple(sorted(frame.returns_at.union(function.returns_at))),
        returns=function.returns or frame.may_return,
    )


def _with_edge(program: Program, function: Function, edge: CallEdge, frame: SecondFrame) -> Function:
    calls, depth = {call.address: call for call in function.calls}, frame.edges[edge]
    if edge.site not in calls and depth is None:
        return replace(function, lost=Problem("a call that only angr finds, at a depth that is not known", edge.site))
    if isinstance(edge.target, int) and edge.target not in program.functions:
        return replace(function, lost=Problem("a call that only angr finds, to code that was not analysed", edge.site))
    call = calls.get(edge.site) or _new_call(function, edge, depth or 0, edge.site not in frame.ending_calls)
    if isinstance(edge.target, int):
        call = replace(call, functions=tuple(sorted({*call.functions, edge.target})))
    elif edge.target:
        may_go_deep = call.format_may_go_deep or format_position(edge.target) is not None  # its format was not read
        call = replace(call, imports=tuple(sorted({*call.imports, edge.target})), format_may_go_deep=may_go_deep)
    if call.route != "pointer" and len(call.functions) + len(call.imports) > 1:
        return replace(function, lost=Problem("a call for which angr finds another target", edge.site))
    calls[edge.site] = call
    return replace(function, calls=tuple(call for _, call in sorted(calls.items())))


def _new_call(function: Function, edge: CallEdge, depth: int, returns: bool) -> CallSite:
    return CallSite(
        address=edge.site,
        size=edge.size,
        is_tail=edge.is_tail,
        # The second walk does not know whether a marked write to rsp lies on the way.
        depth=Depth(depth, depth, depth if function.marked_writes and not edge.is_tail else NOWHERE),
        on_every_path=False,
        returns=returns,
        route="pointer" if not edge.is_named else "direct" if edge.slot is None else "slot",
        is_open=not edge.is_named,
        slot=edge.slot if edge.is_named else None,
        is_lazy=edge.is_lazy,
    )
