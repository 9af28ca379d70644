#include "heap/blocks.h"

#include "heap/zeroing.h"
#include "system.h"

#pragma weak __errno_location

enum {
    // Up to this size a copy costs little, so a block gets just what is asked for.
    SMALL_BLOCK = 4096,
    // A larger one with more room to spare than this ends in a `struct note`.
    SMALL_SPARE = 256,
    GLIBC_IS_MAPPED = 2,      // in the word before a block
    GLIBC_CACHE_KEY_WORD = 1, // of a block in a thread's cache
    MUSL_LEAST_MAPPED = 1 << 17,
};

// How much of a block is in use. Without it, each step of growth would look like shrinking, and wipe all the room.
struct __attribute__((packed, may_alias)) note {
    size_t used;
    uintptr_t check;
};

static size_t least(size_t one, size_t other) {
    return one < other ? one : other;
}

static size_t within_page(const char *start, size_t size) {
    return least(size, PAGE - (uintptr_t)start % PAGE);
}

static void zero_used(char *start, size_t size) {
    if (size >= CHUNK)
        zero_used_chunks(start, size);
    else
        zero_bytes(start, size);
}

// Apart, so that a small block costs no frame, in which the caller's registers would be saved.
__attribute__((noinline)) static void zero_large(char *start, size_t size) {
    char *open = start, *end = start + size;
    for (char *page = start; page < end; page += within_page(page, (size_t)(end - page)))
        if (is_protected_page((uintptr_t)page)) {
            zero_used(open, (size_t)(page - open));
            open = page + within_page(page, (size_t)(end - page));
        }
    zero_used(open, (size_t)(end - open));
}

void zero_block(void *start, size_t size) {
    if (size < PAGE)
        zero_bytes(start, size);
    else
        zero_large(start, size);
}

void zero_pages(char *start, size_t size, size_t empty_pages) {
    for (size_t part, left = empty_pages; size && left; start += part, size -= part) {
        part = within_page(start, size);
        left--;
        if (!is_protected_page((uintptr_t)start) && has_nonzero_byte(start, part)) {
            zero_bytes(start, part);
            left = empty_pages;
        }
    }
}

void copy_block(char *to, const char *from, size_t size) {
    if (size <= PAGE) {
        copy_bytes(to, from, size);
        return;
    }
    for (size_t part; size; to += part, from += part, size -= part) {
        part = within_page(to, size);
        if (has_nonzero_byte(from, part) || has_nonzero_byte(to, part))
            copy_bytes(to, from, part);
    }
}

// Such a block is freed by munmap and resized by mremap, and neither leaves a copy in the process.
static bool has_own_mapping(const struct allocator *allocator, const void *block, size_t usable) {
    if (allocator->kind == GLIBC_ALLOCATOR)
        return ((const size_t *)block)[-1] & GLIBC_IS_MAPPED;
    return allocator->kind == MUSL_ALLOCATOR && usable >= MUSL_LEAST_MAPPED;
}

void wipe_block(const struct allocator *allocator, void *block) {
    size_t usable = allocator->measure(block);
    if (has_own_mapping(allocator, block, usable)) {
        forget_pages((uintptr_t)block, usable);
        return;
    }
    uintptr_t *mark = (uintptr_t *)block + GLIBC_CACHE_KEY_WORD;
    bool is_marked = allocator->cache_key && !is_protected_page((uintptr_t)mark) && *mark == allocator->cache_key;
    zero_block(block, usable);
    if (is_marked)
        *mark = allocator->cache_key;
}

// Wipes what is given up.
static void *resize_in_place(char *block, size_t usable, size_t size) {
    size_t end = usable;
    if (usable > SMALL_BLOCK && usable - size > SMALL_SPARE) {
        end -= sizeof(struct note);
        struct note *note = (struct note *)(block + end);
        if (note->check == ~(note->used ^ (uintptr_t)block)) // without a note, all of it may have been used
            end = least(end, note->used);
        *note = (struct note){size, ~(size ^ (uintptr_t)block)};
    }
    if (end > size)
        zero_block(block + size, end - size);
    return block;
}

static void *allocate_for_move(const struct allocator *allocator, size_t usable, size_t size) {
    int error = errno; // an attempt that fails is not the caller's error
    // Half as much again, so that growth in small steps is linear.
    size_t roomy = usable + usable / 2;
    void *moved = usable > SMALL_BLOCK && size > usable && size < roomy ? allocator->allocate(roomy) : NULL;
    if (!moved)
        moved = allocator->allocate(size);
    errno = error;
    return moved;
}

static void *resize_mapping(const struct allocator *allocator, char *block, size_t usable, size_t size) {
    if (size < usable) // the rest of the last page stays, and a page more where the header reaches into it
        zero_block(block + size, least(usable - size, 2 * (size_t)PAGE));
    return allocator->resize(block, size);
}

void *resize_block(const struct allocator *allocator, void *block, size_t size) {
    if (!size) { // what that gives is the allocator's to say
        wipe_block(allocator, block);
        return allocator->resize(block, 0);
    }
    size_t usable = allocator->measure(block);
    if (has_own_mapping(allocator, block, least(usable, size))) // musl would copy one that becomes small
        return resize_mapping(allocator, block, usable, size);
    bool fits = size <= usable;
    void *moved = fits && size >= usable / 2 ? NULL : allocate_for_move(allocator, usable, size);
    if (!moved) // with no room for a second block, the allocator can only extend this one
        return fits ? resize_in_place(block, usable, size) : allocator->resize(block, size);
    copy_block(moved, block, least(size, usable));
    zero_block(block, usable);
    allocator->release(block);
    return moved;
}
