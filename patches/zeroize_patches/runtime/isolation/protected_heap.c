//     chunk | padding for alignment | header | the block ...
//
// A free chunk is all zeros but for its first word, which leads to the next of its size class. Every change to the
// lists takes effect by one store, so a child of `fork` finds them whole, and it finds the locks open.
#include "protected_heap.h"

#include "heap/blocks.h"
#include "regions.h"
#include "services/messages.h"

#pragma weak __errno_location

enum {
    ARENA = 1 << 20,
    LARGEST_CHUNK = 128 << 10, // a larger one has a region of its own
    OWN_REGION = 255,          // as a size class
    ARENA_LOCK = 0,            // that of size class 0, which no block has
    SIZE_BITS = 46,            // no larger size fits in the address space, and no sum of smaller ones overflows
    SPARE = 64,                // a block that shrinks stays where it is, while it has this and twice what it needs
};

struct header {
    size_t capacity;
    uint32_t distance;   // from the chunk to the block
    uint32_t size_class; // zero once it is freed
};

struct size_class {
    uint32_t number;
    size_t size;
};

static void lock(uint32_t size_class) {
    while (atomic_exchange(&current_domain()->heap_locks[size_class], 1))
        system_call(SYS_sched_yield, 0, 0, 0);
}

static void unlock(uint32_t size_class) {
    atomic_store_explicit(&current_domain()->heap_locks[size_class], 0, memory_order_release);
}

// Steps of 16 bytes up to 128, and then four sizes to each doubling.
static struct size_class class_for(size_t size) {
    uint32_t last = (uint32_t)size - 1;
    uint32_t step_bits = 31 - (uint32_t)__builtin_clz(last | 64) - 2;
    uint32_t steps = (last >> step_bits) + 1;
    return (struct size_class){4 * (step_bits - 4) + steps, (size_t)steps << step_bits};
}

static uintptr_t reuse_chunk(uint32_t size_class) {
    void *_Atomic *list = &current_domain()->free_lists[size_class];
    lock(size_class);
    void **chunk = (void **)*list;
    if (chunk)
        atomic_store_explicit(list, *chunk, memory_order_release);
    unlock(size_class);
    if (chunk)
        *chunk = NULL;
    return (uintptr_t)chunk;
}

static uintptr_t map_chunk(size_t size) {
    const struct cell *region = map_region(HEAP, size);
    return region ? region->low : 0;
}

static uintptr_t cut_chunk(size_t size) {
    struct domain *domain = current_domain();
    lock(ARENA_LOCK);
    uintptr_t chunk = domain->unused_heap;
    if (!chunk || chunk % GRANULE + size > GUARD_PAGES + ARENA)
        chunk = map_chunk(ARENA);
    if (chunk)
        domain->unused_heap = chunk + size;
    unlock(ARENA_LOCK);
    return chunk;
}

void *allocate_protected(size_t size, size_t alignment) {
    if (alignment < sizeof(struct header))
        alignment = sizeof(struct header);
    if ((size | alignment) >> SIZE_BITS)
        return NULL;
    size_t needed = (size ? size : 1) + alignment; // with the header and the padding
    struct size_class class = {OWN_REGION, (needed + PAGE - 1) / PAGE * PAGE};
    uintptr_t chunk;
    if (needed > LARGEST_CHUNK) {
        chunk = map_chunk(class.size);
    } else {
        class = class_for(needed);
        chunk = reuse_chunk(class.number);
        if (!chunk)
            chunk = cut_chunk(class.size);
    }
    if (!chunk)
        return NULL;
    uintptr_t block = (chunk + sizeof(struct header) + alignment - 1) & -alignment;
    ((struct header *)block)[-1] = (struct header){chunk + class.size - block, (uint32_t)(block - chunk), class.number};
    return (void *)block;
}

void *no_memory(void) {
    errno = ENOMEM;
    return NULL;
}

void *allocate_or_fail(size_t size) {
    void *block = allocate_protected(size, 0);
    return block ? block : no_memory();
}

static void set_rights(uint32_t rights) {
    __asm__ volatile("wrpkru" : : "a"(rights), "c"(0), "d"(0) : "memory");
}

// Gives what `restore_key` needs, which is zero if the key was open.
static uint32_t open_key(void) {
    uint32_t bits = current_domain()->key_bits;
    uint32_t rights = 0;
    if (bits)
        __asm__ volatile("rdpkru" : "=a"(rights) : "c"(0) : "rdx");
    if (!(rights & bits))
        return 0;
    set_rights(rights & ~bits);
    return rights;
}

static void restore_key(uint32_t rights) {
    if (rights)
        set_rights(rights);
}

static struct header *header_of(void *block) {
    struct header *header = (struct header *)block - 1;
    if (!header->size_class)
        DIE("a block of the protected heap was freed twice");
    return header;
}

static void release(void *block) {
    struct header *header = header_of(block);
    uint32_t size_class = header->size_class;
    void **chunk = (void **)((char *)block - header->distance);
    zero_block(header, sizeof *header + header->capacity);
    if (size_class == OWN_REGION) {
        unmap_region(cell_of((uintptr_t)block)->first);
        return;
    }
    void *_Atomic *list = &current_domain()->free_lists[size_class];
    lock(size_class);
    *chunk = *list;
    atomic_store_explicit(list, (void *)chunk, memory_order_release);
    unlock(size_class);
}

static void *resize(void *block, size_t size) {
    size_t capacity = header_of(block)->capacity;
    if (!size) {
        release(block);
        return NULL;
    }
    if (size <= capacity && capacity <= 2 * size + SPARE)
        return block;
    // The size classes grow by steps of their own. A larger block grows by half, so that many small steps stay linear.
    size_t roomy = capacity + capacity / 2;
    void *moved = allocate_or_fail(capacity >= LARGEST_CHUNK && capacity < size && size < roomy ? roomy : size);
    if (moved) {
        copy_block(moved, block, size < capacity ? size : capacity);
        release(block);
    }
    return moved;
}

void free_protected(void *block) {
    uint32_t rights = open_key();
    release(block);
    restore_key(rights);
}

void *resize_protected(void *block, size_t size) {
    uint32_t rights = open_key();
    void *resized = resize(block, size);
    restore_key(rights);
    return resized;
}

size_t measure_protected(void *block) {
    uint32_t rights = open_key();
    size_t capacity = header_of(block)->capacity;
    restore_key(rights);
    return capacity;
}
