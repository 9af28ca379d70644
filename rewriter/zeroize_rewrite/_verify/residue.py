"""What a real call left on the stack and in registers, against points 1 and 2 of the contract."""

from collections.abc import Iterator

from zeroize_analysis.x86_64.decode import NAMES, RAX, RDI, RDX, RSI, RSP
from zeroize_patches.specs import ALL_PARTS, Clearing, Part
from zeroize_patches.x86_64.abi import CALLEE_SAVED, SCRATCH

from zeroize_rewrite._emulate.calls import Aftermath
from zeroize_rewrite._emulate.machine import PAINT

ARITHMETIC_FLAGS, ZERO_AND_PARITY = 0x8D5, 0x44
MICROSOFT_VECTORS = range(6, 16)


def residue(call: Aftermath, clearing: Clearing, parts: tuple[Part, ...] = ALL_PARTS) -> Iterator[str]:
    before, after, results = call.before, call.after, clearing.results
    clean = bytes([0, PAINT])
    if "stack" in parts and (count := len(call.stack.translate(None, clean))):
        yield f"{count} bytes on the stack, down to {len(call.stack.lstrip(clean)) + 8} below the caller"
    # A narrow result may be sign-extended to 4 bytes.
    kept = {RAX: max(results.rax, 4 * results.signed), RDX: results.rdx}
    kept |= dict.fromkeys((RSI, RDI), 8 * clearing.microsoft)
    for number in map(NAMES.index, SCRATCH) if "general" in parts else ():
        if _is_dirty(before.general[number], after.general[number], kept.get(number, 0)):
            yield NAMES[number]
    kept = {0: results.xmm0, 1: results.xmm1} | dict.fromkeys(MICROSOFT_VECTORS, 16 * clearing.microsoft)
    if "vector" in parts:
        for number, (old, new) in enumerate(zip(before.vectors, after.vectors, strict=True)):
            yield from [f"xmm{number}"] * _is_dirty(old, new, kept.get(number, 0))
        yield from (f"st{number}" for number in range(results.x87, 8) if after.x87[number][0])


def _is_dirty(old: int, new: int, kept_bytes: int) -> bool:
    return new >> 8 * kept_bytes not in (0, old >> 8 * kept_bytes)


def unrestored(call: Aftermath) -> set[str]:
    names = {
        name
        for name in CALLEE_SAVED
        if len({each.general[NAMES.index(name)] for each in (call.before, call.after)}) > 1
    }
    return names | ({"rsp"} if call.after.general[RSP] != call.before.general[RSP] + 8 else set())
