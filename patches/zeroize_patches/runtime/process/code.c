#include "process/code.h"

#include "process/thread.h"

enum { MOST_FILES = 256 };

// The part of `struct dl_find_object` that is used. It came with glibc 2.35, takes no lock and is safe in a handler.
struct found_file {
    uint64_t flags;
    uintptr_t start, end;
    const void *link_map;
    const uint8_t *index;
    uint64_t reserved[7];
};

// Without that function: the files that the process started with, which are never closed.
static struct code {
    uintptr_t start, end; // of one executable segment
    const uint8_t *index;
} first_files[MOST_FILES];
static size_t first_file_count;
static bool is_loader_lock_unsafe;

static struct code code_of(const struct dl_phdr_info *file, const Elf64_Phdr *segment) {
    const Elf64_Phdr *index = find_segment(file, PT_GNU_EH_FRAME);
    if (!index || segment->p_type != PT_LOAD || !(segment->p_flags & PF_X))
        return (struct code){0, 0, NULL};
    uintptr_t start = file->dlpi_addr + segment->p_vaddr;
    return (struct code){start, start + segment->p_memsz, (const uint8_t *)(file->dlpi_addr + index->p_vaddr)};
}

static int note_file(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    for (size_t n = 0; n < file->dlpi_phnum && first_file_count < MOST_FILES; n++) {
        first_files[first_file_count] = code_of(file, &file->dlpi_phdr[n]);
        first_file_count += first_files[first_file_count].index != NULL;
    }
    return 0;
}

void note_unwind_tables(void) {
    if (!routes.next[ROUTE__dl_find_object])
        dl_iterate_phdr(note_file, NULL);
}

static void note_fork(void) {
    is_loader_lock_unsafe = true;
}

// glibc leaves the lock of dl_iterate_phdr taken in a child if another thread held it.
void avoid_loader_lock_after_fork(void) {
    int (*at_fork)(void (*)(void), void (*)(void), void (*)(void), void *) = routes.next[ROUTE___register_atfork];
    if (at_fork && !routes.next[ROUTE__dl_find_object])
        at_fork(NULL, NULL, note_fork, NULL);
}

static int find_in_file(struct dl_phdr_info *file, size_t size, void *data) {
    (void)size;
    struct code *wanted = data;
    for (size_t n = 0; n < file->dlpi_phnum; n++) {
        struct code code = code_of(file, &file->dlpi_phdr[n]);
        if (wanted->start >= code.start && wanted->start < code.end) {
            *wanted = code;
            return 1;
        }
    }
    return 0;
}

bool is_lookup_limited(void) {
    return !routes.next[ROUTE__dl_find_object] && (thread.handlers || is_loader_lock_unsafe);
}

__attribute__((noinline)) static const uint8_t *find_index(uintptr_t address) {
    int (*find_object)(uintptr_t, struct found_file *) = routes.next[ROUTE__dl_find_object];
    if (find_object) {
        struct found_file found;
        return find_object(address, &found) ? NULL : found.index;
    }
    for (size_t n = 0; n < first_file_count; n++)
        if (address >= first_files[n].start && address < first_files[n].end)
            return first_files[n].index;
    struct code wanted = {address, 0, NULL};
    if (!is_lookup_limited())
        dl_iterate_phdr(find_in_file, &wanted);
    return wanted.index;
}

uintptr_t file_of(uintptr_t address) {
    return (uintptr_t)find_index(address);
}

struct unwind_rule rule_at(uintptr_t address) {
    const uint8_t *index = find_index(address);
    return index ? read_unwind_rule(index, address) : (struct unwind_rule){.base = NO_RULE};
}
