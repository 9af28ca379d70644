#include "process/allocator.h"

#include "heap/zeroing.h"
#include "process/routes.h"

#include <stdlib.h>

enum {
    GLIBC_SMALLEST_BLOCK = 24,
    // A larger block never goes to a thread's cache, and holding it twice would show in the peak.
    LARGE_BLOCK = 1 << 16,
    GLIBC_LINK_BYTES = 32, // what glibc may write at the start of a free block; it also writes the last word
    GLIBC_NOT_PLAIN = 6,   // in the word before a block: it has a mapping to itself, or is not from the main arena
};

static bool is_from_allocator(enum route route) {
    return routes.allocator.measure && routes.file[route] == routes.file[ROUTE_free];
}

static bool is_programs_allocator(void) {
    return routes.first_malloc == routes.allocator.allocate;
}

static enum allocator_kind kind_of_allocator(void) {
    if (routes.file[ROUTE_free] != routes.c_library.dlpi_addr)
        return OTHER_ALLOCATOR;
    if (is_glibc()) // before 2.34 another allocator's hooks can take its place
        return routes.has_free_hook ? OTHER_ALLOCATOR : GLIBC_ALLOCATOR;
    return routes.next[ROUTE_reallocarray] ? MUSL_ALLOCATOR : OTHER_ALLOCATOR; // that came just after the present one
}

void choose_allocator(void) {
    // All four must come from one file, or its blocks cannot be measured and moved.
    uintptr_t file = routes.file[ROUTE_free];
    if (routes.file[ROUTE_malloc] == file && routes.file[ROUTE_realloc] == file &&
        routes.file[ROUTE_malloc_usable_size] == file)
        routes.allocator =
            (struct allocator){routes.next[ROUTE_malloc], routes.next[ROUTE_free], routes.next[ROUTE_realloc],
                               routes.next[ROUTE_malloc_usable_size], .kind = kind_of_allocator()};
    struct symbol_table libc = symbols_of(&routes.c_library);
    bool may_be_hooked = routes.has_free_hook && !find_address(&libc, "_Fork"); // which came as the hooks went
    if (is_glibc() && file != libc.base && !may_be_hooked)
        routes.deep_allocator = (struct allocator){find_address(&libc, "malloc"), find_address(&libc, "free"),
                                                   find_address(&libc, "realloc"),
                                                   find_address(&libc, "malloc_usable_size"), .kind = GLIBC_ALLOCATOR};
}

void start_fast_free(void) {
    struct allocator *allocator = &routes.allocator;
    if (allocator->kind != GLIBC_ALLOCATOR || !is_programs_allocator())
        return;
    volatile uintptr_t *block = allocator->allocate(GLIBC_SMALLEST_BLOCK);
    if (!block)
        return;
    block[1] = 0;
    allocator->release((void *)block);
    allocator->cache_key = block[1];
    routes.fast_free = allocator->release;
}

// `free` itself is in free.S, and comes here for all but glibc's small blocks.
void measure_and_free(void *block);
void measure_and_free(void *block) {
    need_routes();
    if (block && routes.allocator.measure)
        wipe_block(&routes.allocator, block);
    NEXT(free)(block);
}

static bool can_wipe_after_growth(const struct allocator *allocator, void *block, size_t size) {
    if (size <= LARGE_BLOCK || allocator->kind != GLIBC_ALLOCATOR || ((size_t *)block)[-1] & GLIBC_NOT_PLAIN)
        return false;
    size_t usable = allocator->measure(block);
    return usable >= LARGE_BLOCK && size > usable && routes.is_single_threaded && *routes.is_single_threaded;
}

// glibc often extends a large block where it is. With one thread it may try, since nothing can take the old block
// before that is wiped. The bytes where glibc links a free block are kept out of it meanwhile.
__attribute__((noinline)) static void *grow_then_wipe(const struct allocator *allocator, char *block, size_t size) {
    char start[GLIBC_LINK_BYTES], end[sizeof(size_t)];
    size_t last = allocator->measure(block) - sizeof end;
    copy_bytes(start, block, sizeof start), zero_bytes(block, sizeof start);
    copy_bytes(end, block + last, sizeof end), zero_bytes(block + last, sizeof end);
    uintptr_t old_break = (uintptr_t)NEXT(sbrk)(0);
    char *grown = allocator->resize(block, size), *kept = grown ? grown : block;
    copy_bytes(kept, start, sizeof start), zero_bytes(start, sizeof start);
    copy_bytes(kept + last, end, sizeof end), zero_bytes(end, sizeof end);
    uintptr_t low = (uintptr_t)block + sizeof start, high = (uintptr_t)block + last;
    uintptr_t new_break = (uintptr_t)NEXT(sbrk)(0);
    if (high <= old_break && high > new_break) // the kernel has taken the rest back
        high = new_break;
    if (kept != block && high > low)
        zero_block((void *)low, high - low);
    return grown;
}

static void *resize(const struct allocator *allocator, void *block, size_t size) {
    if (can_wipe_after_growth(allocator, block, size))
        return grow_then_wipe(allocator, block, size);
    return resize_block(allocator, block, size);
}

EXPORTED void *realloc(void *block, size_t size) {
    need_routes();
    return block && routes.allocator.measure ? resize(&routes.allocator, block, size) : NEXT(realloc)(block, size);
}

// A function from any other file than the allocator, such as the C++ library's delete, is left to call `free`.
static bool must_wipe(enum route route, const void *block) {
    need_routes();
    return block && is_from_allocator(route) && is_programs_allocator();
}

EXPORTED void *reallocarray(void *block, size_t count, size_t size) {
    size_t bytes;
    if (must_wipe(ROUTE_reallocarray, block) && !__builtin_mul_overflow(count, size, &bytes))
        return resize(&routes.allocator, block, bytes);
    if (routes.next[ROUTE_reallocarray])
        return NEXT(reallocarray)(block, count, size);
    return realloc(block, __builtin_mul_overflow(count, size, &bytes) ? SIZE_MAX : bytes);
}

typedef void deallocator(void *block, size_t second, size_t third);

static void free_with_size(void *block, size_t second, size_t third, enum route route) {
    if (must_wipe(route, block))
        measure_and_free(block);
    else if (routes.next[route])
        ((deallocator *)routes.next[route])(block, second, third);
    else // a weak reference found the export before it was withdrawn
        routes.first_free(block);
}

static void delete_block(void *block, size_t second, size_t third, enum route route) {
    if (must_wipe(route, block))
        wipe_block(&routes.allocator, block);
    if (routes.next[route])
        ((deallocator *)routes.next[route])(block, second, third);
    else
        routes.first_free(block);
}

#define DEFINE(name, by)                                                                                               \
    EXPORTED deallocator wiping_##name __asm__(#name);                                                                 \
    void wiping_##name(void *block, size_t second, size_t third) {                                                     \
        by(block, second, third, ROUTE_##name);                                                                        \
    }
#define DEFINE_SIZED_FREE(name) DEFINE(name, free_with_size)
#define DEFINE_DELETE(name) DEFINE(name, delete_block)
SIZED_FREES(DEFINE_SIZED_FREE)
DELETES(DEFINE_DELETE)

void deep_free(void *block) {
    if (block)
        wipe_block(&routes.deep_allocator, block);
    routes.deep_allocator.release(block);
}

void *deep_realloc(void *block, size_t size) {
    return block ? resize(&routes.deep_allocator, block, size) : routes.deep_allocator.resize(block, size);
}
