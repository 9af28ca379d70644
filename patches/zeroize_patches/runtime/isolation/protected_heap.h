// The heap under a domain's key.
#pragma once

#include "domain.h"

static inline bool is_protected(const void *block) {
    return region_at((uintptr_t)block, HEAP) != NULL;
}

// Whether this is a call whose blocks are to be protected. The key is then open.
static inline bool is_protecting(void) {
    const struct cell *stack = region_at(stack_pointer(), STACK);
    return stack && stack->protects_heap && current_domain()->has_heap;
}

// Gives zeros, or NULL. The alignment is zero or a power of two, and the key must be open.
void *allocate_protected(size_t size, size_t alignment);
// The same, as malloc does it.
void *allocate_or_fail(size_t size);
// Sets errno, and gives NULL.
void *no_memory(void);

// Any code may call these three with a protected block, since they open the key for themselves.
void free_protected(void *block);
void *resize_protected(void *block, size_t size);
size_t measure_protected(void *block);
