// How to get from a frame of a hardened file to its caller's. x86_64/wiping/frame_table.py writes the tables.
#pragma once

#include <stdint.h>

// The last bytes of a file's added code. The offsets count from the file's lowest address.
struct frame_table {
    uint32_t self, end, tracked, tracked_end, rows, rows_end, unwind_index, cache;
};

// The flags of a rule. Above them come the depth of the caller's rbp below the caller's rsp, or zero if rbp is
// unchanged, and then the distance from the base to the caller's rsp.
enum { BY_RBP = 1, IS_FIXED_FRAME = 2, HAS_FACTS = 4, RBP_DEPTH = 0xF8, OFFSET_SHIFT = 8 };
enum { RBP_FRAME = 16 << OFFSET_SHIFT | 16 | BY_RBP };
// The flags of a frame's facts. Above them is the depth that no tracked frame answers for.
enum { BELOW_RSP = 1, MAY_RESUME = 2, IS_LOST = 4, MAY_SUSPEND = 8, DEPTH_SHIFT = 4 };

// With an offset of zero there is no way up.
struct step {
    uint32_t rule, facts;
};

static inline uintptr_t base_of(const struct frame_table *table) {
    return (uintptr_t)table - table->self;
}

// `back` is the offset of a return address. A file has one of the first two, under the name of the third.
struct step listed_step(const struct frame_table *table, uint32_t back);
struct step parsed_step(const struct frame_table *table, uint32_t back);
struct step find_step(const struct frame_table *table, uint32_t back);
