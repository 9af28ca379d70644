// What runs first in the release functions of an allocator inside a hardened file. x86_64/release_wipes.py calls it.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// The signatures are jemalloc's. A function that takes fewer arguments, such as malloc or free, ignores the rest.
typedef size_t measure_function(void *block, int flags);
typedef size_t class_function(size_t size, int flags);

struct inner_allocator {
    measure_function *measure;
    void *(*allocate)(size_t size, int flags);
    union { // it wipes the block itself
        void (*release)(void *block, int flags);
        void (*release_sized)(void *block, size_t size, int flags);
    };
    size_t (*resize_in_place)(void *block, size_t size, size_t extra, int flags); // may be null, with the next
    class_function *size_class;
    bool release_takes_size;
    bool has_classes; // a sized release then needs the block to be of the very class of its size
};

// Writes only to pages that hold something, so that those which the program never touched still cost no memory.
void wipe_released(char *block, size_t size, size_t keep);
void wipe_lost_end(char *block, size_t size, size_t extra, int flags, measure_function *measure,
                   class_function *size_class);

// Each gives the resized block, or null if the allocator's own function is to run.
void *wiping_realloc(const struct inner_allocator *allocator, char *block, size_t size);
void *wiping_rallocx(const struct inner_allocator *allocator, char *block, size_t size, int flags);
void *wiping_arena_ralloc(const struct inner_allocator *allocator, bool zeroes, char *block, size_t usable, size_t size,
                          size_t alignment);
