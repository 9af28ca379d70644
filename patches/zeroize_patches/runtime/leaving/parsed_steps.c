// Reads a step from the file's unwind tables, and keeps it for the next walk.
#include "leaving/steps.h"

#include <stddef.h>

#include "unwind_rules/unwind_rules.h"

// One page, since a server finds it cold at each request. A set of four keeps its few dozen steps from colliding.
enum { SET_BITS = 7, WAYS = 4 };
static const uint32_t SPREAD = 0x9E3779B9; // 2**32 over the golden ratio

// The facts of a function, by its first address, or of one call, by its last byte.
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

// An entry is one word with its whole key, and goes when its file does. So threads and handlers need no lock.
static uint64_t *set_for(const struct frame_table *table, uint32_t key) {
    return (uint64_t *)(base_of(table) + table->cache) + (size_t)(key * SPREAD >> (32 - SET_BITS)) * WAYS;
}

__attribute__((always_inline)) static uint32_t recall(const struct frame_table *table, uint32_t key) {
    const uint64_t *set = set_for(table, key);
    uint32_t found = 0;
#pragma clang loop unroll(full)
    for (size_t way = 0; way < WAYS; way++) { // with no branch to mispredict
        uint64_t entry = __atomic_load_n(set + way, __ATOMIC_RELAXED);
        found |= (uint32_t)(entry >> 32) & -(uint32_t)((uint32_t)entry == key);
    }
    return found;
}

static void remember(const struct frame_table *table, uint32_t key, uint32_t value) {
    uint64_t *set = set_for(table, key), entry = (uint64_t)value << 32 | key;
    for (size_t way = 0; way < WAYS; way++)
        entry = __atomic_exchange_n(set + way, entry, __ATOMIC_RELAXED);
}

__attribute__((noinline)) static struct step learn(const struct frame_table *table, uint32_t back) {
    uintptr_t base = base_of(table);
    struct unwind_rule rule = read_unwind_rule((const uint8_t *)(base + table->unwind_index), base + back - 1);
    if (rule.base == NO_RULE || rule.rbp_depth & ~(uint32_t)RBP_DEPTH || rule.offset > UINT32_MAX >> OFFSET_SHIFT)
        return (struct step){0};
    struct step step = {rule.offset << OFFSET_SHIFT | rule.rbp_depth | (rule.base == FROM_RBP ? BY_RBP : 0),
                        facts_at(table, back - 1) | facts_at(table, rule.function_start - base)};
    remember(table, back, step.rule | (step.facts ? HAS_FACTS : 0));
    if (step.facts)
        remember(table, ~back, step.facts);
    return step;
}

struct step parsed_step(const struct frame_table *table, uint32_t back) {
    struct step step = {recall(table, back), 0};
    if (step.rule & HAS_FACTS)
        step.facts = recall(table, ~back);
    return (step.rule & HAS_FACTS ? step.facts : step.rule) ? step : learn(table, back);
}
