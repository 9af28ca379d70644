"""The added code's own data. It starts as zero and needs no constructor, so it serves calls made during relocation."""

from . import domains
from .abi import PAGE

HINT_BITS = 16

_ALWAYS = {
    "level": 4,
    "tripwire_enabled": 4,  # 1 once the tripwire may be used
    "margin": 4,
    "shallow": 4,
    "tile_margin": 4,  # zero without AMX
    "has_apx": 4,
    "spare": 40,  # so that the hints start a cache line
    "hints": 8 << HINT_BITS,
}


def size(is_isolated: bool) -> int:
    isolation = sum(domains.VARIABLES.values()) + PAGE + domains.DOMAIN_BYTES + domains.BADGE_BYTES
    return sum(_ALWAYS.values()) + (isolation if is_isolated else 0)


def addresses(base: int) -> dict[str, int]:
    found, end = {"badge": base + size(is_isolated=True) - domains.BADGE_BYTES}, base
    for name, length in (_ALWAYS | domains.VARIABLES).items():
        found[name], end = end, end + length
    return found | {"domain": end + -end % PAGE}
