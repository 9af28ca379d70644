"""Finds room for a jump around a write to rsp."""

from collections.abc import Collection

from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Instruction, Program

from .decode import RIP, RSP, Decoder, operation

Window = tuple[Instruction, ...]

_JUMP = 5
_LONGEST_INSTRUCTION = 15


def find_detours(sites: Collection[int], image: Image, program: Program) -> tuple[list[Window], set[int]]:
    """The detours, and the sites that have no room for one."""
    decoder, leaders, visited = Decoder(image), program.leaders, program.instructions

    def movable(address: int) -> Instruction | None:
        found = decoder.at(address) if address in visited else None
        if found is None:
            return None
        op = operation(found.mnemonic, found.text)
        if op.is_branch:
            is_short_jump = op.name[0] == "j" and "cxz" not in op.name and found.size == 2
            return found if is_short_jump and isinstance(op.operands[0], int) else None
        return None if op.name == "endbr64" or (op.memory and op.memory.base == RIP) else found

    def before(address: int) -> Instruction | None:
        candidates = map(movable, range(address - _LONGEST_INSTRUCTION, address))
        return next((found for found in candidates if found and found.address + found.size == address), None)

    windows: list[list[Instruction]] = []
    stuck = set()
    for site in sorted(sites):
        taken_end = windows[-1][-1].address + windows[-1][-1].size if windows else 0
        first = movable(site)
        if first is None or not _can_be_previewed(first):
            stuck.add(site)
            continue
        if site < taken_end:
            continue
        window = [first]
        while sum(instruction.size for instruction in window) < _JUMP:
            start, end = window[0].address, window[-1].address + window[-1].size
            if end not in leaders and (following := movable(end)):
                window.append(following)
            elif start == taken_end and start not in leaders:
                window = windows.pop() + window
            elif start not in leaders and (previous := before(start)):
                window.insert(0, previous)
            else:
                stuck.add(site)
                break
        else:
            windows.append(window)
    return [tuple(window) for window in windows], stuck


def _can_be_previewed(instruction: Instruction) -> bool:
    """The stub works out the new rsp before the instruction runs."""
    op = operation(instruction.mnemonic, instruction.text)
    return op.name in ("mov", "lea", "add", "sub", "and", "xchg") and RSP in op.writes
