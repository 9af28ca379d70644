// Stand-ins for free, realloc and operator delete that zero the block first.
//
// A block is measured by `malloc_usable_size`, and only if that comes from the file that frees the block. Under an
// allocator that lacks it, blocks are freed as they are, and the library says so once as it loads.
#include "stand_ins/stand_ins.h"

#include "heap/blocks.h"
#include "services/messages.h"
#include "text.h"

#include <dlfcn.h>
#include <malloc.h>

#pragma weak dladdr
#pragma weak free
#pragma weak malloc
#pragma weak malloc_usable_size
#pragma weak realloc
#pragma weak reallocarray

#define IMPORTED __attribute__((weak, visibility("default")))
#define EACH_PLAIN_DELETE(X) X(_ZdlPv) X(_ZdlPvSt11align_val_t) X(_ZdaPv) X(_ZdaPvSt11align_val_t)

typedef void deallocator(void *block, size_t second, size_t third);
// Exported by the library that `run` preloads.
IMPORTED void zeroize_rewrite_wipes_heap(void);
// Where this is defined, so is the C++ library's own operator delete, which calls free.
IMPORTED void in_cxx_library(void) __asm__("_ZSt15get_new_handlerv");

static bool can_measure_malloc, can_measure_new;
static enum allocator_kind kind;

// Made for each call from the import slots, which are read-only, so that no writable pointer leads to a function.
#define ALLOCATOR (&(const struct allocator){malloc, free, realloc, malloc_usable_size, .kind = kind})

__attribute__((noinline)) static void wipe(void *block) {
    wipe_block(ALLOCATOR, block);
}

__attribute__((noinline)) static void *resize(void *block, size_t size) {
    return resize_block(ALLOCATOR, block, size);
}

void stand_in_free(void *block) {
    if (block && can_measure_malloc)
        wipe(block);
    free(block);
}

void *stand_in_realloc(void *block, size_t size) {
    return block && can_measure_malloc ? resize(block, size) : realloc(block, size);
}

void *stand_in_reallocarray(void *block, size_t count, size_t size) {
    size_t bytes;
    bool can_resize = block && can_measure_malloc && !__builtin_mul_overflow(count, size, &bytes);
    return can_resize ? resize(block, bytes) : reallocarray(block, count, size);
}

#define STAND_IN(name)                                                                                                 \
    IMPORTED deallocator real_##name __asm__(#name);                                                                   \
    deallocator stand_in_##name;                                                                                       \
    void stand_in_##name(void *block, size_t second, size_t third)

// After our realloc, the size that the caller knows is not the one that the allocator does.
#define SIZED_FREE(name)                                                                                               \
    STAND_IN(name) {                                                                                                   \
        if (block && can_measure_malloc)                                                                               \
            stand_in_free(block);                                                                                      \
        else                                                                                                           \
            real_##name(block, second, third);                                                                         \
    }

#define DELETE(name)                                                                                                   \
    STAND_IN(name) {                                                                                                   \
        if (block && can_measure_new)                                                                                  \
            wipe(block);                                                                                               \
        real_##name(block, second, third);                                                                             \
    }

#define SIZED_DELETE(name)                                                                                             \
    STAND_IN(name) {                                                                                                   \
        if (block)                                                                                                     \
            zero_block(block, second);                                                                                 \
        real_##name(block, second, third);                                                                             \
    }

SIZED_FREE(free_sized)
SIZED_FREE(free_aligned_sized)
EACH_PLAIN_DELETE(DELETE)
DELETE(_ZdlPvRKSt9nothrow_t)
DELETE(_ZdlPvSt11align_val_tRKSt9nothrow_t)
DELETE(_ZdaPvRKSt9nothrow_t)
DELETE(_ZdaPvSt11align_val_tRKSt9nothrow_t)
SIZED_DELETE(_ZdlPvm)
SIZED_DELETE(_ZdlPvmSt11align_val_t)
SIZED_DELETE(_ZdaPvm)
SIZED_DELETE(_ZdaPvmSt11align_val_t)

// All NULL if no file holds it.
__attribute__((noinline)) static Dl_info file_of(const void *function) {
    Dl_info file = {0};
    if (dladdr && function)
        dladdr(function, &file);
    return file;
}

static void warn(void) {
    if (!zeroize_rewrite_wipes_heap) // else `free` is that library's, which does the wiping
        SAY("this allocator's blocks cannot be measured, so they are freed without being wiped");
}

void start_c_heap(void) {
    Dl_info allocator = file_of(free);
    const char *name = allocator.dli_fname ? base_name(allocator.dli_fname) : "";
    if (text_equals(name, "libc.so.6"))
        kind = GLIBC_ALLOCATOR;
    else if (after_prefix(name, "ld-musl-") && reallocarray) // that came just after musl's present allocator
        kind = MUSL_ALLOCATOR;
    can_measure_malloc = allocator.dli_fbase && file_of(malloc_usable_size).dli_fbase == allocator.dli_fbase;
    if (!can_measure_malloc)
        warn();
}

static bool ends_in_free(const void *delete) {
    const void *file = file_of(delete).dli_fbase;
    return file == file_of(free).dli_fbase || file == file_of(in_cxx_library).dli_fbase;
}

void start_heap(void) {
    start_c_heap();
    if (!can_measure_malloc)
        return;
#define AND_ENDS_IN_FREE(name) &&ends_in_free(real_##name)
#define AND_BOTH_END_IN_FREE(name) AND_ENDS_IN_FREE(name) AND_ENDS_IN_FREE(name##RKSt9nothrow_t)
    can_measure_new = true EACH_PLAIN_DELETE(AND_BOTH_END_IN_FREE);
    if (!can_measure_new)
        warn();
}
