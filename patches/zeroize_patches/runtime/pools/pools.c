#include "pools.h"

#include <stdint.h>

#include "heap/blocks.h"
#include "heap/zeroing.h"
#include "system.h"

enum {
    ALIGNMENT_FLAGS = 0x3f, // MALLOCX_LG_ALIGN
    ZERO_FLAG = 0x40,       // MALLOCX_ZERO
    CLASSES_PER_DOUBLING = 4,
    LEAST_LARGE_CLASS = 16 << 10, // a smaller block lies in a slab, and no block shrinks to that in place
    GROWTH_SHARE = 4,             // tcmalloc grows a block by at least a quarter, so that small steps stay linear
    // Growing and shrinking look alike, so to look at all that is spare would make growth in small steps quadratic.
    EMPTY_SPARE_PAGES = 4,
    TOP_BIT = 63,
};

void wipe_released(char *block, size_t size, size_t keep) {
    if (size >= PAGE && size > keep)
        zero_pages(block + keep, size - keep, SIZE_MAX);
    else if (size > keep)
        zero_bytes(block + keep, size - keep);
}

void wipe_lost_end(char *block, size_t size, size_t extra, int flags, measure_function *measure,
                   class_function *size_class) {
    size_t usable = measure(block, 0);
    if (size >= usable || extra >= usable - size)
        return;
    size_t kept = size_class(size + extra, flags & ALIGNMENT_FLAGS);
    if (kept >= LEAST_LARGE_CLASS)
        wipe_released(block, usable, kept);
}

static bool is_aligned(uintptr_t value, int flags) {
    return !(value & ((1UL << (flags & ALIGNMENT_FLAGS)) - 1));
}

// Whether the allocator's own function is certain to leave the block where it is.
static bool stays(const struct inner_allocator *allocator, const char *block, size_t usable, size_t size, int flags) {
    if (size > usable || !is_aligned((uintptr_t)block | usable, flags))
        return false;
    if (!allocator->has_classes)
        return size >= usable / 2;
    size_t power_below = 1UL << (TOP_BIT - __builtin_clzl((usable - 1) | 1));
    return usable - size < power_below / CLASSES_PER_DOUBLING;
}

static void release(const struct inner_allocator *allocator, void *block, size_t size, int flags) {
    if (allocator->release_takes_size)
        allocator->release_sized(block, size, flags);
    else
        allocator->release(block, flags);
}

// With no room for a second block, it is left to the allocator to extend the first or to fail.
static void *move(const struct inner_allocator *allocator, char *block, size_t usable, size_t size, int flags) {
    size_t grown = usable + usable / GROWTH_SHARE;
    char *moved = !allocator->has_classes && usable < size && size < grown ? allocator->allocate(grown, flags) : NULL;
    if (!moved)
        moved = allocator->allocate(size, flags);
    if (!moved)
        return NULL;
    if (!is_aligned((uintptr_t)moved, flags)) { // only malloc is linked in, and it takes no flags
        release(allocator, moved, size, flags & ~ALIGNMENT_FLAGS);
        return NULL;
    }
    copy_bytes(moved, block, size < usable ? size : usable);
    release(allocator, block, usable, flags & ~ALIGNMENT_FLAGS); // the flags' alignment is the new block's
    return moved;
}

void *wiping_rallocx(const struct inner_allocator *allocator, char *block, size_t size, int flags) {
    size_t usable = block ? allocator->measure(block, 0) : 0;
    if (!usable) // tcmalloc can measure nothing until its constructor has run
        return NULL;
    if (!size) {
        wipe_released(block, usable, 0);
        return NULL;
    }
    if (stays(allocator, block, usable, size, flags)) {
        zero_pages(block + size, usable - size, EMPTY_SPARE_PAGES);
        return NULL;
    }
    if (allocator->resize_in_place && is_aligned((uintptr_t)block, flags)) {
        size_t wanted = allocator->size_class(size, flags);
        if (wanted && allocator->resize_in_place(block, wanted, 0, flags) == wanted) {
            if (wanted < usable)
                wipe_released(block, wanted, size);
            return block;
        }
    }
    return move(allocator, block, usable, size, flags);
}

void *wiping_realloc(const struct inner_allocator *allocator, char *block, size_t size) {
    return wiping_rallocx(allocator, block, size, 0);
}

void *wiping_arena_ralloc(const struct inner_allocator *allocator, bool zeroes, char *block, size_t usable, size_t size,
                          size_t alignment) {
    int flags = (alignment ? __builtin_ctzl(alignment) : 0) | (zeroes ? ZERO_FLAG : 0);
    if (!stays(allocator, block, usable, size, flags))
        return move(allocator, block, usable, size, flags);
    wipe_released(block, usable, size); // nothing can measure the block, so its release wipes only the new size
    return NULL;
}
