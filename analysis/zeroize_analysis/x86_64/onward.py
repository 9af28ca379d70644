"""Where control can go on when the instruction does not say: after a call or a breakpoint, and from a blind jump."""

from collections.abc import Collection, Iterator

from zeroize_analysis.facts import Instruction

from .targets import Targets
from .values import Case


def continues_after(targets: Targets, at: Instruction, is_certain: bool, is_frameless: bool) -> bool:
    """Whether the bytes after a call are the same function. `is_certain` says that the callee is seen to return.

    What follows a call that never returns is other code. The unwind table shows that where the callee does not.
    """
    after, frame = at.address + at.size, targets.frames.at(at.address)
    following = targets.decoder.past_padding(after, targets.boundaries)
    if frame is None:
        if following in targets.boundaries:
            # A compiler has a frame at every call, so this is assembly that runs on into its next symbol.
            return is_certain and is_frameless and following in targets.starts
        return targets.image.is_code(following) and (is_certain or targets.decoder.at(following) is not None)
    if following >= frame.end or (following in targets.boundaries and not is_certain):
        return False
    if frame.row(at.address).depth == frame.row(following).depth:
        return True
    return is_certain and following == after and _pops(targets, after)


def _pops(targets: Targets, address: int) -> bool:
    """Hand-written unwind rules often come before the instruction that they describe."""
    found = targets.decoder.at(address)
    return found is not None and (found.mnemonic in ("pop", "leave") or found.text.startswith("rsp,"))


def orphans(targets: Targets, jump: int, visited: Collection[int], taken: Collection[int]) -> Iterator[int]:
    """Code that nothing else reaches and that a jump could: in its function, or a case of a table in `taken`."""
    frames = targets.frames
    frame = frames.at(jump)
    candidates = targets.instruction_starts(*targets.extent(jump))
    for table in taken:
        if frame and targets.image.is_constant(table):  # these may lie in the function's `.cold` part
            candidates |= targets.cases(Case(table, table), jump) - targets.starts
    for address in sorted(candidates.difference(visited)):
        there = frames.at(address)
        is_same_frame = frame is None or (there is not None and there.row(address).depth == frame.row(jump).depth)
        if is_same_frame and targets.decoder.past_padding(address, set()) == address:
            yield address
