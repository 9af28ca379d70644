// Wiping the blocks of an allocator that can measure them. `run` and --wipe-heap share this. It makes no system call.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum allocator_kind { OTHER_ALLOCATOR, GLIBC_ALLOCATOR, MUSL_ALLOCATOR };

struct allocator {
    void *(*allocate)(size_t);
    void (*release)(void *);
    void *(*resize)(void *, size_t);
    size_t (*measure)(void *);
    // glibc catches a second free of a small block by this mark, which the first one left. 0 where it is unknown.
    uintptr_t cache_key;
    enum allocator_kind kind;
};

// Writes only to pages that hold something, so that those which the program never touched still cost no memory.
void zero_block(void *start, size_t size);
// The same for a caller that must keep the vector registers but xmm0, and so is slower. It ends after that many pages
// in a row with nothing to wipe.
void zero_pages(char *start, size_t size, size_t empty_pages);
void copy_block(char *to, const char *from, size_t size);
// Zeroes a block that is about to be freed, unless the allocator will give its pages back to the kernel.
void wipe_block(const struct allocator *allocator, void *block);
// realloc, for a block that is not NULL. The allocator would move it without wiping it, so the move is made here.
void *resize_block(const struct allocator *allocator, void *block, size_t size);

// The target that uses this folder defines these two.
bool is_protected_page(uintptr_t address);
void forget_pages(uintptr_t start, size_t size); // the allocator is about to unmap them
