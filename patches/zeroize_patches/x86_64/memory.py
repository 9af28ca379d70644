"""The added code's own data. It starts as zero and needs no constructor, so it serves calls made during relocation."""

# A record: one call in progress, and how deep it has gone. Records are cache lines of their own.
CELL = 64
TOP, LOW, NEXT, SLOT, NEXT_OF_ALL = 0, 8, 16, 24, 48
# The first record of a bucket counts the OTHERS that are in use, and is their HEAD.
HEAD, OTHERS = 32, 40
# A slot: what that call needs to return. It shares TOP, LOW and HEAD, so a retired slot can be its own record.
RETURN_ADDRESS, SAVED_RBX, RECORD = 40, 48, 56
CLAIMED = 1  # a TOP that holds no rsp

BUCKET_BITS = 10
RETIRED_SLOTS = 4096
POOL_BYTES = 16384 * CELL  # past this, each cell takes a page from the kernel

_SIZES = {
    "level": 4,
    "wired": 4,  # 1 once the tripwire may be used
    "margin": 4,
    "shallow": 4,
    "all_records": 8,
    "protection_key": 4,
    "key_bits": 4,  # the key's two bits in PKRU
    "thread_key": 4,  # plus one
    "measurable": 4,
    "stack_cursor": 24,
    "pool_used": 8,
    "retired_count": 56,
    "buckets": CELL << BUCKET_BITS,
    "stack_buckets": 8 << BUCKET_BITS,
    "retired": 8 * RETIRED_SLOTS,
    "pool": POOL_BYTES,
}
SIZE = sum(_SIZES.values())


def addresses(base: int) -> dict[str, int]:
    found = {}
    for name, size in _SIZES.items():
        found[name], base = base, base + size
    return found
