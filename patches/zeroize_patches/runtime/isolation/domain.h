// A domain: one protection key, and the regions of memory under it. x86_64/domains.py describes it for the assembly.
// Files of every release share one, so no field may move.
#pragma once

#include <link.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "services/thread.h"
#include "system.h"

enum {
    GRANULE = 1 << 24,
    CELL_COUNT = 16384,
    GUARD_PAGES = 16 * PAGE, // below each region
    THREAD_BITS = 10,
    SIZE_CLASSES = 64,
    MOST_HOOKS = 64,
    CACHE_LINE = 64,
};
enum kind { STACK = 1, HEAP };

// One for each granule. Those of one region all hold `low`, `size`, `kind` and `first`, which holds the rest.
struct cell {
    uintptr_t low;
    _Atomic size_t size;
    struct cell *_Atomic first;
    struct cell *next;
    _Atomic uintptr_t caller;    // the outer frame of the call that has this stack, or 0
    _Atomic uintptr_t suspended; // that call's rsp on this stack while it runs a callback, or 0
    _Atomic uintptr_t thread;
    uint16_t ticket; // the domain's age when the call was suspended, or the stack taken away
    uint8_t kind;
    bool keeps_key, protects_heap, keeps_callbacks, blocks_signals, is_shrunk;
};

// It stands for free, realloc and their kin, none of which has more arguments.
typedef void *Hooked(void *block, size_t second, size_t third);

enum late_filter { STILL_LOADING, NO_FILTER_SEEN, FILTER_PASSED, FILTER_FAILED };

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding)
struct domain {
    // `fork` gives a child zeros up to `key`.
    struct cell *_Atomic last_used[1 << THREAD_BITS];
    _Atomic uint32_t is_locked;
    alignas(CACHE_LINE) _Atomic uint32_t heap_locks[SIZE_CLASSES];

    alignas(PAGE) _Atomic uint32_t key;
    uint32_t key_bits, is_watched, has_heap, copies_stacks;
    _Atomic uint32_t age; // how often no stack was idle
    alignas(CACHE_LINE) struct cell *_Atomic first_stack;
    struct cell *_Atomic next_suspect;
    _Atomic size_t cursor;
    uintptr_t unused_heap;
    int (*redirect)(struct dl_phdr_info *file, size_t size, void *unused);
    uintptr_t hooks;
    _Atomic enum late_filter late_filter;
    alignas(CACHE_LINE) void *_Atomic free_lists[SIZE_CLASSES];
    Hooked *originals[MOST_HOOKS];

    alignas(PAGE) _Atomic uint32_t away[1 << THREAD_BITS]; // how many of a thread's calls are suspended
    struct cell cells[CELL_COUNT];
};

enum keys { KEYS_OFF, KEYS_USE, KEYS_REQUIRE };

// Of one hardened file. isolation/parts.py writes them.
struct settings {
    size_t stack_size;
    size_t keys;
};

#pragma GCC visibility push(hidden)
extern const struct settings isolation_settings;
extern struct domain own_domain __asm__("domain");
extern uintptr_t domain_offset;
#pragma GCC visibility pop

// This file's own, or the one that it has joined.
static inline struct domain *current_domain(void) {
    return (struct domain *)((uintptr_t)&own_domain + domain_offset);
}

static inline struct cell *cell_of(uintptr_t address) {
    return &current_domain()->cells[address / GRANULE % CELL_COUNT];
}

// The first cell of the region of this kind that holds the address, or NULL.
static inline struct cell *region_at(uintptr_t address, enum kind kind) {
    struct cell *cell = cell_of(address);
    return address - cell->low < cell->size && cell->kind == kind ? cell->first : NULL;
}

// Its place in `last_used` and `away`, by Fibonacci hashing.
static inline size_t thread_hash(uintptr_t thread) {
    return (uint32_t)thread * 0x9E3779B9U >> (32 - THREAD_BITS);
}
