#include "regions.h"

#include "keys.h"

enum {
    // Of a stack. The limit on locked memory is small, and shared with the library's own use of it.
    LOCKED = 16 * PAGE,
    MOST_REFUSALS = 64,
    STRETCHES = 64,
};

// Of x86_64/processor.py.
extern uint32_t level;
extern uint8_t tripwire_enabled;
void detect(void);

static long map_nothing(uintptr_t hint, size_t size) {
    return system_call_6(SYS_mmap, (long)hint, (long)size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
                         0);
}

// Takes address space at `start`, and nowhere else.
static bool reserve_at(uintptr_t start, size_t size) {
    long got = map_nothing(start, size);
    if (got == -EAGAIN) { // after mlockall a new mapping counts as locked, and this one is past the limit
        size_t whole = size;
        size = PAGE;
        got = map_nothing(start, PAGE);
        if (got == (long)start) {
            system_call(SYS_munlock, got, PAGE, 0);
            if (system_call_6(SYS_mremap, got, PAGE, (long)whole, 0, 0, 0) == got)
                return true;
        }
    } else if (got == (long)start) {
        return true;
    }
    if (got >= 0)
        unmap((uintptr_t)got, (uintptr_t)got + size);
    return false;
}

bool protect(uintptr_t start, size_t size, int access) {
    uint32_t key = current_domain()->key && may_ask_for_key() ? current_domain()->key : 0;
    return system_call_6(key ? SYS_pkey_mprotect : SYS_mprotect, (long)start, (long)size, access, key, 0, 0) == 0 &&
           system_call(SYS_madvise, (long)start, (long)size, MADV_DONTDUMP) == 0;
}

static void lock_on_fault(uintptr_t start, size_t size) {
    system_call(SYS_mlock2, (long)start, (long)size, MLOCK_ONFAULT);
}

// Makes reserved pages usable.
static bool furnish(uintptr_t start, size_t size) {
    if (system_call(SYS_madvise, (long)start, (long)size, MADV_DONTNEED) != 0)
        lock_on_fault(start, size); // mlockall has locked them, and would fill every one
    return protect(start, size, PROT_READ | PROT_WRITE);
}

// It may fail: the limit is the user's.
static void lock_region(const struct cell *region) {
    if (!level)
        detect();
    size_t size = region->size;
    size_t locked = region->kind == STACK && size > LOCKED ? LOCKED : size;
    if (tripwire_enabled && size) // it is off only under Valgrind, which complains of the system call
        lock_on_fault(region->low + size - locked, locked);
}

void lock_regions_again(void) {
    struct domain *domain = current_domain();
    if (domain->is_locked)
        return;
    domain->is_locked = true;
    if (!domain->cursor) // no region was ever made
        return;
    for (struct cell *cell = domain->cells; cell < domain->cells + CELL_COUNT; cell++)
        if (cell->first == cell)
            lock_region(cell);
}

// The first cell goes last, so that no other region can start there and be taken for this one.
static void free_cells(struct cell *first, size_t count) {
    while (count--) {
        first[count].size = 0;
        first[count].first = NULL;
    }
}

static bool claim_cells(struct cell *first, size_t count) {
    if (count > (size_t)(current_domain()->cells + CELL_COUNT - first))
        return false;
    for (size_t claimed = 0; claimed < count; claimed++) {
        struct cell *none = NULL;
        if (!atomic_compare_exchange_strong(&first[claimed].first, &none, first)) {
            free_cells(first, claimed);
            return false;
        }
    }
    return true;
}

static size_t granules(size_t size) {
    return (GUARD_PAGES + size + GRANULE - 1) / GRANULE;
}

// A stack should lie below every thread's own, since a checked longjmp refuses to go down. So regions start halfway up
// to the thread, and each domain has a stretch of its own there.
static uintptr_t next_place(size_t count) {
    struct domain *domain = current_domain();
    uintptr_t halfway = thread_pointer() / 2;
    uintptr_t stretch = ((uintptr_t)domain >> 20) % STRETCHES * (halfway / 4 / STRETCHES);
    return (halfway + stretch + atomic_fetch_add(&domain->cursor, count) % CELL_COUNT * GRANULE) / GRANULE * GRANULE;
}

// Where the kernel has room, or 0.
static uintptr_t any_place(size_t size) {
    size += GUARD_PAGES + GRANULE;
    long got = map_nothing(0, size);
    if (got < 0)
        return 0;
    unmap((uintptr_t)got, (uintptr_t)got + size);
    return ((uintptr_t)got + GRANULE - 1) / GRANULE * GRANULE;
}

// Reserves the address space and the cells of a region. Gives the start of its guard, or 0.
static uintptr_t reserve_region(size_t size) {
    size_t count = granules(size);
    bool asks_kernel = false;
    for (int tries = 0, refusals = 0; tries < 2 * CELL_COUNT && refusals < MOST_REFUSALS; tries++) {
        uintptr_t start = asks_kernel ? any_place(size) : next_place(count);
        if (asks_kernel && !start)
            break;
        asks_kernel = false;
        if (!claim_cells(cell_of(start), count))
            continue;
        if (start && reserve_at(start, GUARD_PAGES + size))
            return start;
        free_cells(cell_of(start), count);
        asks_kernel = ++refusals >= MOST_REFUSALS / 2; // a sanitizer or an emulator may own the domain's stretch
    }
    return 0;
}

struct cell *map_region(enum kind kind, size_t size) {
    size_t count = granules(size);
    uintptr_t start = count < CELL_COUNT ? reserve_region(size) : 0;
    if (!start)
        return NULL;
    struct cell *first = cell_of(start);
    uintptr_t low = start + GUARD_PAGES;
    if (!furnish(low, size)) {
        unmap(start, low + size);
        free_cells(first, count);
        return NULL;
    }
    for (struct cell *cell = first; cell < first + count; cell++) {
        cell->low = low;
        cell->kind = (uint8_t)kind;
        cell->size = size; // last, since it makes the cell match an address
    }
    lock_region(first);
    return first;
}

void unmap_region(struct cell *region) {
    uintptr_t low = region->low;
    size_t size = region->size;
    free_cells(region, granules(size)); // first, or another thread's new mapping there would be taken for ours
    unmap(low - GUARD_PAGES, low + size);
}

bool map_stack_below(const struct cell *stack, uintptr_t end) {
    size_t size = end - stack->low;
    if (!reserve_at(stack->low - GUARD_PAGES, GUARD_PAGES + size) || !furnish(stack->low, size))
        return false;
    lock_region(stack);
    return true;
}
