"""The report's account of the cross-check with angr."""

from collections.abc import Iterable

from zeroize_analysis.facts import Problem

from zeroize_rewrite._core.plan.cross_check import CheckedPlan
from zeroize_rewrite._reports.model import CrossCheck, Remark


def describe_cross_check(checked: CheckedPlan) -> CrossCheck:
    opinion, program = checked.opinion, checked.library.program
    if opinion is None:
        return CrossCheck(not_run=checked.not_run)

    def remarks(problems: Iterable[tuple[int, Problem]]) -> list[Remark]:
        """Code that several functions share is listed once."""
        functions = {problem: function for function, problem in sorted(problems, reverse=True)}
        return sorted(Remark(address, program.name(at), reason) for (reason, address), at in functions.items())

    frames = {address: opinion.frames[address] for address in checked.plan.boundary.protected}
    calls = {call.address for address in frames for call in program.functions[address].calls}
    confirmed = {edge.site for frame in frames.values() for edge in frame.edges if edge.is_named}
    return CrossCheck(
        engine=opinion.engine,
        functions=len(frames),
        calls=len(calls),
        confirmed_calls=len(calls & confirmed),
        stepped_over=opinion.stepped_over,
        adopted=remarks(checked.adopted),
        settled=remarks((at, problem) for at, frame in frames.items() for problem in frame.ruled_out),
        unfollowed=remarks((at, problem) for at, frame in frames.items() for problem in frame.unfollowed),
    )
