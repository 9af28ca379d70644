"""The added code's own data. It starts as zero and needs no constructor, so it serves calls made during relocation."""

from . import domains
from .abi import PAGE

HINT_BITS, START_BITS = 16, 12
LEAVES, LEAF_BYTES = 1024, 1024  # for 16 MiB of stack
# What the members of a group share, from the start of the hints. The clock's cache line holds no hint.
CLOCK_AT, IS_FULL_AT, HAS_COROUTINES_AT = -64, -56, -48
OWNERS_OF_LEAVES_AT = 8 << HINT_BITS
STARTS_AT = OWNERS_OF_LEAVES_AT + 8 * LEAVES
LEAVES_AT = STARTS_AT + (8 << START_BITS)
TABLES_END = LEAVES_AT + LEAVES * LEAF_BYTES
# Each costs a call from outside a test. runtime/linking/group.c has the same figure.
MOST_PEERS = 7

_ALWAYS = {
    "level": 4,
    "tripwire_enabled": 4,  # 1 once the tripwire may be used
    "margin": 4,
    "shallow": 4,
    "tile_margin": 4,  # zero without AMX
    "has_apx": 2,
    "has_known_callers": 2,
    "to_shared_hints": 8,
    **{f"peer_{number}{part}": 8 for number in range(MOST_PEERS) for part in ("", ".size")},
    "plain_start": 8,  # with the next, the code that reads no stack arguments; empty until the first call
    "plain_end": 8,
    "must_sweep": 8,  # 1 for good once a mark has left its wipe to a sweep
    "spare": 24,  # so that the clock starts a cache line
    "clock": -CLOCK_AT,
    "hints": TABLES_END,
    "step_cache": PAGE,  # runtime/leaving/parsed_steps.c has the same figure
}


def size(is_isolated: bool) -> int:
    isolation = sum(domains.VARIABLES.values()) + PAGE + domains.DOMAIN_BYTES + domains.BADGE_BYTES
    return sum(_ALWAYS.values()) + (isolation if is_isolated else 0)


def addresses(base: int) -> dict[str, int]:
    found, end = {"badge": base + size(is_isolated=True) - domains.BADGE_BYTES}, base
    for name, length in (_ALWAYS | domains.VARIABLES).items():
        found[name], end = end, end + length
    return found | {"domain": end + -end % PAGE}
