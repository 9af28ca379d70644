// Reads a step from the file's unwind tables, and keeps it for the next walk.
#include "leaving/steps.h"

#include <stddef.h>

#include "unwind_rules/unwind_rules.h"

enum { CACHE_BITS = 10 };
static const uint32_t SPREAD = 0x9E3779B9; // 2**32 over the golden ratio

// The facts of a function, by its first address, or of a fixed frame, by the last byte of its call.
struct row {
    uint32_t address, facts;
};

static uint32_t facts_at(const struct frame_table *table, uintptr_t address) {
    const struct row *rows = (const struct row *)(base_of(table) + table->rows);
    for (size_t low = 0, high = (table->rows_end - table->rows) / sizeof *rows; low < high;) {
        size_t middle = (low + high) / 2;
        if (rows[middle].address == address)
            return rows[middle].facts;
        if (rows[middle].address < address)
            low = middle + 1;
        else
            high = middle;
    }
    return 0;
}

__attribute__((noinline)) static struct step learn(const struct frame_table *table, uint32_t back, uint64_t *entry) {
    uintptr_t base = base_of(table);
    struct unwind_rule rule = read_unwind_rule((const uint8_t *)(base + table->unwind_index), base + back - 1);
    if (rule.base == NO_RULE || rule.rbp_depth & ~(uint32_t)RBP_DEPTH || rule.offset > UINT32_MAX >> OFFSET_SHIFT)
        return (struct step){0};
    struct step step = {rule.offset << OFFSET_SHIFT | rule.rbp_depth | (rule.base == FROM_RBP ? BY_RBP : 0),
                        facts_at(table, back - 1) | facts_at(table, rule.function_start - base)};
    if (!step.facts)
        __atomic_store_n(entry, (uint64_t)step.rule << 32 | back, __ATOMIC_RELAXED);
    return step;
}

// An entry is one word with its whole key, and goes when its file does. So threads and handlers need no lock.
struct step parsed_step(const struct frame_table *table, uint32_t back) {
    uint64_t *entry = (uint64_t *)(base_of(table) + table->cache) + (back * SPREAD >> (32 - CACHE_BITS));
    uint64_t word = __atomic_load_n(entry, __ATOMIC_RELAXED);
    return (uint32_t)word == back ? (struct step){(uint32_t)(word >> 32), 0} : learn(table, back, entry);
}
