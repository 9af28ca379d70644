"""The added code's own data. It starts as zero and needs no constructor, so it serves calls made during relocation."""

from .cells import POOL_BYTES

HINT_BITS = 16
BUCKET_BITS = 10

_ALWAYS = {
    "level": 4,
    "wired": 4,  # 1 once the tripwire may be used
    "margin": 4,
    "shallow": 4,
    "tile_margin": 4,  # zero without AMX
    "has_apx": 4,
    "measurable": 40,
    "hints": 8 << HINT_BITS,
}
_ISOLATION = {
    "protection_key": 4,
    "key_bits": 4,  # the key's two bits in PKRU
    "thread_key": 8,  # plus one
    "stack_cursor": 8,
    "pool_used": 40,
    "stack_buckets": 8 << BUCKET_BITS,
    "pool": POOL_BYTES,
}


def size(is_isolated: bool) -> int:
    return sum(_ALWAYS.values()) + (sum(_ISOLATION.values()) if is_isolated else 0)


def addresses(base: int) -> dict[str, int]:
    found = {}
    for name, length in (_ALWAYS | _ISOLATION).items():
        found[name], base = base, base + length
    return found
