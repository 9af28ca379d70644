"""The recorder's tables, which its code writes and the tracer reads. Pages that are never touched cost nothing."""

import struct
from enum import IntEnum

from zeroize_patches.x86_64.abi import PAGE

MULTIPLIER = 0x9E3779B97F4A7C15  # odd, with well-mixed bits
_WORD = (1 << 64) - 1


class RecorderField(IntEnum):
    """What one call has in place of a stack frame. There is one for each call that may be under way at once."""

    BUSY, RESUME, SAVED = 0, 8, 16
    RETURN = 72  # the caller's return address; 0 for a call that only frees
    SIZE, OLD_BLOCK, RESULT_CELL = 80, 88, 96
    STACK_ID = 104
    OLD_END, OLD_OWNERS = 112, 120
    FRAMES = 128


class FrameBase(IntEnum):
    """The register from which a frame's extent is measured."""

    UNKNOWN, RSP, RBP = 0, 1, 2


WORKSPACE_SIZE, WORKSPACES, RETURN_STUB_SIZE = 256, 256, 16
DEPTH = 15  # frames; from malloc through stdio and OpenSSL's BIO to the program is about twelve

# How to step over the frame that holds a return address: the address, the frame's end relative to its base, where
# rbp is saved relative to that end (or 0), and the base. The tracer fills these in when the recorder asks.
RULE, RULE_BITS = struct.Struct("<QihBx"), 17
# Each distinct call stack, once: its hash and its return addresses. Its index is its id; 0 stands for unknown.
STACK, STACK_BITS, STACK_PROBES, ID_BITS = struct.Struct(f"<Q{DEPTH}Q"), 18, 16, 20
# The last block at an address: that address, its size, the ids of the stacks that allocated and freed it, a serial.
BLOCK, BLOCK_BITS, FREED = struct.Struct("<QQIIQ"), 22, 1 << 31
# For each 8-byte word of a freed block: a short hash of its content, and the two ids of the first block that was freed
# with that content. A later owner of the address who leaves the word alone does not take the blame for it.
STAMP_SIZE, STAMP_BITS, STAMP_HASH_SHIFT = 8, 24, 2 * ID_BITS
MOST_STAMPED = 64 << 10  # bytes of a block, which bounds the cost of one call
REGION_BITS = 26  # within a region of this size, neighbours in the heap are neighbours in a table

CODE_SIZE = 16 << 10
# A cell with that address; zero there turns the recorder off. Its page is wiped on fork, so a child that the tracer
# cannot reach never records.
WORKSPACES_END = CODE_SIZE
SERIAL = WORKSPACES_END + PAGE
WORKSPACES_AT = SERIAL + PAGE
RULES_AT = WORKSPACES_AT + WORKSPACES * WORKSPACE_SIZE
BLOCKS_AT = RULES_AT + (RULE.size << RULE_BITS)
STAMPS_AT = BLOCKS_AT + (BLOCK.size << BLOCK_BITS)
STACKS_AT = STAMPS_AT + (STAMP_SIZE << STAMP_BITS)
AREA_SIZE = STACKS_AT + (STACK.size << STACK_BITS) + PAGE  # the last probes run past the table's end


def rule_index(address: int) -> int:
    return (address * MULTIPLIER & _WORD) >> 64 - RULE_BITS


def stamp_index(address: int) -> int:
    region = ((address >> REGION_BITS) * MULTIPLIER & _WORD) >> 64 - STAMP_BITS
    return (address // STAMP_SIZE + region) % (1 << STAMP_BITS)


def stamp_hash(address: int, content: int) -> int:
    return ((address * MULTIPLIER ^ content) * MULTIPLIER & _WORD) >> STAMP_HASH_SHIFT
