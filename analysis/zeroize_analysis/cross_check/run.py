"""Runs the cross-check: angr recovers the control flow, and the second walk follows rsp along it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.facts import Problem, Program
from zeroize_analysis.program.engine import angr_project

from .code import RecoveredCode
from .flow import LoaderSlot
from .frames import SecondFrame, walk_all

_WITHOUT_FDE = 256


@dataclass(frozen=True)
class SecondOpinion:
    engine: str
    frames: Mapping[int, SecondFrame]  # for each function of the program
    stepped_over: int


def second_opinion(
    image: Image, frames: UnwindTables, program: Program, as_imports: Mapping[int, str] | None = None
) -> SecondOpinion:
    """angr is told where the program's functions and blocks start, and none of its edges or depths.

    `as_imports` is given for a part of a file, and angr is then kept to the code of that part.
    """
    pads = {each.landing_pad for frame in frames.all for each in frame.landing_ranges}
    regions = None if as_imports is None else _regions(frames, program)
    hints = pads | (program.leaders & program.instructions)
    with angr_project(image, {"backend": "elf", "base_addr": image.start}, use_sim_procedures=False) as project:
        from .recovery import recover

        flow = recover(project, image, frames, set(program.functions), hints, regions)
    if as_imports:
        slots = {
            at: slot._replace(target=as_imports.get(slot.target, slot.target)) if isinstance(slot.target, int) else slot
            for at, slot in flow.slots.items()
        }
        flow = replace(flow, slots=slots | {at: LoaderSlot(name, False) for at, name in as_imports.items()})
    jumps = {call.address for function in program.functions.values() for call in function.calls if call.is_tail}
    found = walk_all(RecoveredCode(image, frames, flow, program.functions.keys(), jumps))
    for address, frame in found.items():
        unseen = (call for call in program.functions[address].calls if call.address not in frame.instructions)
        frame.unfollowed.update(Problem("a call that angr does not come to", call.address) for call in unseen)
    return SecondOpinion(flow.engine, found, flow.stepped_over)


def _regions(frames: UnwindTables, program: Program) -> list[tuple[int, int]]:
    """All of each FDE that the first walk came to, so that angr can find what that missed."""
    regions: list[tuple[int, int]] = []
    for address in sorted(program.instructions):
        frame = frames.at(address)
        start, end = (frame.start, frame.end) if frame else (address, address + _WITHOUT_FDE)
        if regions and start <= regions[-1][1]:
            start, end = regions[-1][0], max(end, regions.pop()[1])
        regions.append((start, end))
    return regions
