"""No branch on the return path, taken or not, may reach the caller without a fence."""

from collections.abc import Iterable

from zeroize_analysis.facts import Instruction
from zeroize_analysis.x86_64.decode import operation

from .breach import BreachError


def check_fences(code: dict[int, Instruction], starts: Iterable[int]) -> None:
    """`starts` are the instructions to which the real functions return."""
    pending = [(start, False) for start in starts]
    seen = set(pending)
    while pending:
        address, fenced = pending.pop()
        found = code.get(address)
        if found is None:
            raise BreachError(f"the return path leaves the added code at {address:#x}")
        op, following = operation(found.mnemonic, found.text), []
        if op.name == "ret":
            if not fenced:
                raise BreachError(f"the `ret` at {address:#x} can be reached before the branches above it are settled")
        elif op.name == "call":  # to a routine that comes back
            following = [(address + found.size, False)]
        elif op.is_branch:
            if not isinstance(target := op.operands[0], int):
                raise BreachError(f"the indirect branch at {address:#x} could be steered past the wipe")
            following = [(target, False)]
            if op.name != "jmp":
                following.append((address + found.size, False))
        elif op.name != "ud2":
            following = [(address + found.size, op.name == "lfence" or (fenced and not op.stores))]
        pending += [step for step in following if step not in seen]
        seen.update(following)
