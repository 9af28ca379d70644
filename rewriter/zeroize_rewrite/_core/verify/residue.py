"""What a real call left on the stack and in registers, against points 1 and 2 of the contract."""

from collections.abc import Iterator

from zeroize_analysis.x86_64.decode import NAMES, RSP
from zeroize_patches.specs import ALL_PARTS, Clearing, Part
from zeroize_patches.x86_64.abi import CALLEE_SAVED, SCRATCH

from zeroize_rewrite._contract import is_residue, stack_residue, surviving_bytes
from zeroize_rewrite._core.emulate.calls import Aftermath
from zeroize_rewrite._core.emulate.machine import PAINT


def residue(call: Aftermath, clearing: Clearing, parts: tuple[Part, ...] = ALL_PARTS) -> Iterator[str]:
    count, depth = stack_residue(call.stack, PAINT)
    if "stack" in parts and count:
        yield f"{count} bytes on the stack, down to {depth + 8} below the caller"
    before, after, surviving = call.before.by_name(), call.after.by_name(), surviving_bytes(clearing)
    names = [*SCRATCH] if "general" in parts else []
    if "vector" in parts:
        names += [name for name in after if name not in NAMES]
    yield from (name for name in names if is_residue(before[name], after[name], surviving.get(name, 0)))


def unrestored(call: Aftermath) -> set[str]:
    names = {
        name
        for name in CALLEE_SAVED
        if len({each.general[NAMES.index(name)] for each in (call.before, call.after)}) > 1
    }
    return names | ({"rsp"} if call.after.general[RSP] != call.before.general[RSP] + 8 else set())
