#include "process/pages.h"

#include "process/routes.h"

#include "heap/blocks.h"

#include <linux/futex.h>

// A tree over page numbers, as a page table is. An entry tells of all its pages at once, or leads to a node.
typedef uint16_t entry;
enum { OPEN, PROTECTED, UNKNOWN, FIRST_NODE };
enum {
    LEAF_BITS = 12,
    BRANCH_BITS = 8,
    ROOT_BITS = LEAF_BITS + 3 * BRANCH_BITS, // 48 bits of address, which is more than a program gets unasked
    NODES = 2048,                            // a leaf serves 16 MiB; none is ever freed
    MOST_PROBES = 32,
};

static union node {
    entry entries[1 << BRANCH_BITS];
    uint64_t pages[(1 << LEAF_BITS) / 64];
} nodes[NODES];
static uint32_t nodes_taken;
static entry root;

// Gives a node that says what `whole` did, or UNKNOWN if there is none left.
static entry new_node(entry whole, unsigned bits) {
    if (__atomic_load_n(&nodes_taken, __ATOMIC_RELAXED) >= NODES)
        return UNKNOWN;
    uint32_t index = __atomic_fetch_add(&nodes_taken, 1, __ATOMIC_RELAXED);
    if (index >= NODES)
        return UNKNOWN;
    for (size_t n = 0; whole == PROTECTED && n < 1 << BRANCH_BITS; n++)
        nodes[index].entries[n] = bits == LEAF_BITS ? UINT16_MAX : PROTECTED;
    return (entry)(FIRST_NODE + index);
}

// The number of pages that each part of a node stands for, as a power of two.
static unsigned part_bits(unsigned bits) {
    return bits == LEAF_BITS ? 6 : bits - BRANCH_BITS;
}

// Sets the pages from `page` to the end of one entry or word, or to `end` if that comes first. Gives the next page.
static uint64_t set_some(uint64_t page, uint64_t end, entry state) {
    entry *place = &root;
    for (unsigned bits = ROOT_BITS;;) {
        uint64_t count = 1UL << bits, next = (page | (count - 1)) + 1;
        entry seen = __atomic_load_n(place, __ATOMIC_ACQUIRE);
        bool is_whole = page % count == 0 && next <= end;
        if (seen == state || (seen == UNKNOWN && !is_whole))
            return next;
        if (seen < FIRST_NODE) {
            entry wanted = is_whole ? state : new_node(seen, bits);
            __atomic_compare_exchange_n(place, &seen, wanted, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
            continue;
        }
        union node *node = &nodes[seen - FIRST_NODE];
        size_t part = page % count >> part_bits(bits);
        if (bits == LEAF_BITS) {
            uint64_t mask = (end - page < 64 ? (1UL << (end - page)) - 1 : UINT64_MAX) << page % 64;
            if (state == PROTECTED)
                __atomic_fetch_or(&node->pages[part], mask, __ATOMIC_RELAXED);
            else
                __atomic_fetch_and(&node->pages[part], ~mask, __ATOMIC_RELAXED);
            return (page | 63) + 1;
        }
        place = &node->entries[part];
        bits = part_bits(bits);
    }
}

void set_protected(uintptr_t start, size_t size, bool is_protected) {
    uint64_t end = (start + size + PAGE - 1) / PAGE;
    if (end > 1UL << ROOT_BITS)
        return;
    for (uint64_t page = start / PAGE; size && page < end;)
        page = set_some(page, end, is_protected ? PROTECTED : OPEN);
}

// The state of a page. If that is OPEN, so are all from `first` up to it.
static entry state_of(uint64_t page, uint64_t *first) {
    entry seen = __atomic_load_n(&root, __ATOMIC_ACQUIRE);
    unsigned bits = ROOT_BITS;
    for (; seen >= FIRST_NODE; bits = part_bits(bits)) {
        const union node *node = &nodes[seen - FIRST_NODE];
        size_t part = page % (1UL << bits) >> part_bits(bits);
        if (bits == LEAF_BITS) {
            uint64_t at_or_below = __atomic_load_n(&node->pages[part], __ATOMIC_RELAXED) << (63 - page % 64);
            *first = at_or_below ? page + 1 - (unsigned)__builtin_clzl(at_or_below) : page / 64 * 64;
            return *first > page ? PROTECTED : OPEN;
        }
        seen = __atomic_load_n(&node->entries[part], __ATOMIC_ACQUIRE);
    }
    *first = page >> bits << bits;
    return seen;
}

// The last resort. The kernel adds 0 to the page's first word, by the call that a filter is least likely to forbid.
static bool is_writable(uint64_t page) {
    int nobody = 0;
    return system_call_6(SYS_futex, (long)&nobody, FUTEX_WAKE_OP_PRIVATE, 0, 0, (long)(page * PAGE),
                         FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_LT, 0)) >= 0;
}

uintptr_t above_protected(uintptr_t low, uintptr_t high) {
    uintptr_t open_from = high;
    for (int probes = 0; open_from > low;) {
        uint64_t page = (open_from - 1) / PAGE, first;
        entry state = state_of(page, &first);
        if (state == PROTECTED || (state == UNKNOWN && (probes++ == MOST_PROBES || !is_writable(page))))
            return open_from;
        open_from = (state == OPEN ? first : page) * PAGE;
    }
    return low;
}

bool is_protected_page(uintptr_t address) {
    return __atomic_load_n(&root, __ATOMIC_RELAXED) != OPEN && above_protected(address, address + 1) != address;
}

// For the wipes inside a file's own allocator.
EXPORTED bool zeroize_rewrite_is_protected_page(uintptr_t address);
bool zeroize_rewrite_is_protected_page(uintptr_t address) {
    return is_protected_page(address);
}

void forget_pages(uintptr_t start, size_t size) {
    set_protected(start, size, false);
}
