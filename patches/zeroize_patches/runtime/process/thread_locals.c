#include "process/thread_locals.h"

#include "heap/zeroing.h"
#include "process/pages.h"
#include "process/thread.h"

enum {
    MOST_BLOCKS = 128,
    USUAL_ALIGNMENT = 1024, // with this, glibc's record of a thread still starts in the top page
    // What glibc reserves without `run`: its record of the thread, and room for libraries that are opened later.
    STOCK_RESERVE = 2304 + 1664,
    THREAD_GAP = 640, // see roots.S
};

static struct block {
    uintptr_t file, depth; // below the thread pointer, where it is the same in every thread
    const void *image;
    size_t image_size, size;
} blocks[MOST_BLOCKS];
static size_t block_count, total_size, largest_alignment, own_module;

// glibc's dynamic thread vector, which has had this form since 2.26. The entry before the first holds the length.
struct vector_entry {
    uintptr_t block;
    void *allocation; // NULL for a block at the top of the stack
};
#define UNALLOCATED UINTPTR_MAX

static uintptr_t *thread_pointer(void) {
    uintptr_t *pointer;
    __asm__("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
}

static void note_block(const struct dl_phdr_info *file, const Elf64_Phdr *segment) {
    total_size += segment->p_memsz;
    if (segment->p_align > largest_alignment)
        largest_alignment = segment->p_align;
    if (file->dlpi_tls_data == &thread)
        own_module = file->dlpi_tls_modid;
    else if (file->dlpi_tls_data && block_count < MOST_BLOCKS)
        blocks[block_count++] =
            (struct block){file->dlpi_addr, (uintptr_t)thread_pointer() - (uintptr_t)file->dlpi_tls_data,
                           (const void *)(file->dlpi_addr + segment->p_vaddr), segment->p_filesz, segment->p_memsz};
}

static int note_file(struct dl_phdr_info *file, size_t size, void *left) {
    (void)size;
    const Elf64_Phdr *segment = find_segment(file, PT_TLS);
    if (segment)
        note_block(file, segment);
    return !--*(size_t *)left;
}

void find_thread_locals(void) {
    size_t left = routes.first_file_count;
    dl_iterate_phdr(note_file, &left);
}

static size_t static_size(void) {
    void (*get)(size_t *, size_t *) = routes.next[ROUTE__dl_get_tls_static_info];
    size_t size = total_size + block_count * largest_alignment, alignment;
    if (get)
        get(&size, &alignment);
    return size;
}

size_t added_to_stacks(void) {
    size_t size = is_glibc() ? static_size() : 0, stock = total_size + STOCK_RESERVE;
    return page_above((size > stock ? size - stock : 0) + sizeof thread + THREAD_GAP);
}

size_t extra_tls_alignment(void) {
    return largest_alignment > USUAL_ALIGNMENT ? largest_alignment : 0;
}

// The C library frees memory after the last destructor, so it and the allocator keep their variables.
static bool is_still_used(uintptr_t file) {
    return file == routes.c_library.dlpi_addr || file == routes.first_free_file || file == routes.file[ROUTE_free] ||
           file == routes.file[ROUTE_malloc] || file == routes.file[ROUTE_pthread_create];
}

// glibc would free these only when it uses the stack again. A late use of one allocates it afresh.
static void free_dynamic_blocks(void) {
    struct vector_entry *vector = (struct vector_entry *)thread_pointer()[1];
    size_t length = vector[-1].block;
    if (!own_module || own_module > length || vector[own_module].block != (uintptr_t)&thread)
        return; // it has another form
    for (struct vector_entry *entry = vector + 1; entry <= vector + length; entry++) {
        void *allocation = entry->allocation;
        if (allocation && entry->block != UNALLOCATED) {
            *entry = (struct vector_entry){UNALLOCATED, NULL};
            routes.first_free(allocation);
        }
    }
}

void reset_thread_locals(void) {
    if (is_glibc())
        free_dynamic_blocks();
    size_t deepest = static_size();
    for (const struct block *block = blocks; block < blocks + block_count; block++) {
        if (block->depth > deepest || block->depth < block->size || is_still_used(block->file))
            continue;
        char *start = (char *)thread_pointer() - block->depth;
        copy_bytes(start, block->image, block->image_size);
        zero_block(start + block->image_size, block->size - block->image_size);
    }
}
