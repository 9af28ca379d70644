// Maps, locks and unmaps the regions of the current domain.
#pragma once

#include "domain.h"

// Gives the first cell of a new region, or NULL. The size is a multiple of a page.
struct cell *map_region(enum kind kind, size_t size);
void unmap_region(struct cell *region);
// Maps a stack's guard and its pages up to `end` again, where they were.
bool map_stack_below(const struct cell *stack, uintptr_t end);
// Puts the pages under the key, and leaves them out of core dumps.
bool protect(uintptr_t start, size_t size, int access);
// A child of `fork` inherits no lock.
void lock_regions_again(void);

static inline void unmap(uintptr_t start, uintptr_t end) {
    system_call(SYS_munmap, (long)start, (long)(end - start), 0);
}
