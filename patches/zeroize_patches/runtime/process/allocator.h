// The exports that free memory.
#pragma once

#include <stddef.h>

// Fills in the routes' allocators. It calls none of them.
void choose_allocator(void);
// Lets `free` wipe glibc's small blocks without a call.
void start_fast_free(void);

// For a module that is bound to glibc's allocator while the program uses another.
void deep_free(void *block);
void *deep_realloc(void *block, size_t size);
