"""Decides whether control falls through a call or a breakpoint."""

from collections.abc import Collection

from zeroize_analysis.facts import Instruction

from .targets import Targets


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


def unreached_continuation(targets: Targets, at: Instruction, may_return: bool, reached: Collection[int]) -> bool:
    """Whether only a return from this call can lead to the code after it, though it was taken not to return there.

    Unwind rules that were written by hand may be wrong, and a function with the name `err` may return.
    """
    after, frame = at.address + at.size, targets.frames.at(at.address)
    following = targets.decoder.past_padding(after, reached)
    if frame is None or following >= frame.end or following in reached or targets.is_filler(following):
        return False
    if any(site.landing_pad == following for site in frame.landing_ranges):
        return False
    return may_return or frame.row(at.address).depth == frame.row(following).depth
