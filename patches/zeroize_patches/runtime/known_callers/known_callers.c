// As a library loads, finds the files whose calls to it were examined, and notes where each lies.
//
// A place must be forgotten before other code can take it. The program never goes away. A library calls __cxa_finalize
// when it does, which runs a handler of ours. So it counts only if it needs us: we are then still there.

#include "known_callers.h"

#include <link.h>
#include <stdbool.h>

#include "fingerprint.h"
#include "symbols/symbols.h"
#include "text.h"

int __cxa_atexit(void (*)(void *), void *, void *); // NOLINT: the C++ ABI names it
#pragma weak __cxa_atexit
#pragma weak dl_iterate_phdr

enum { MOST_HOLDERS = 32 };

uintptr_t caller_places[MOST_FILES];
extern volatile bool has_known_callers;

struct search {
    const struct known_file *rows;
    size_t count, seen;
    uint8_t state[MOST_FILES];
    const char *holders[MOST_HOLDERS]; // our name, and those of the files that keep us loaded
    size_t holder_count;
    const char *name; // for count_named
    size_t named;
};

enum { ABSENT, LOADED, HOLDS_US };

static const char *string_of(const struct dl_phdr_info *file, const Elf64_Dyn *entry) {
    return symbols_of(file).names + entry->d_un.d_val;
}

static const Elf64_Dyn *dynamic_of(const struct dl_phdr_info *file) {
    const Elf64_Phdr *segment = find_segment(file, PT_DYNAMIC);
    return segment ? (const Elf64_Dyn *)(file->dlpi_addr + segment->p_vaddr) : NULL;
}

static const char *name_of(const struct dl_phdr_info *file) {
    for (const Elf64_Dyn *entry = dynamic_of(file); entry && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_SONAME)
            return string_of(file, entry);
    return file->dlpi_name ? base_name(file->dlpi_name) : "";
}

static int count_named(struct dl_phdr_info *file, size_t size, void *context) {
    (void)size;
    struct search *search = context;
    bool has_path = file->dlpi_name && text_equals(base_name(file->dlpi_name), search->name);
    search->named += has_path || text_equals(name_of(file), search->name);
    return 0;
}

// If two files have one name, there is no telling which of them another file needs.
static void add_holder(struct search *search, const struct dl_phdr_info *file) {
    search->name = name_of(file);
    search->named = 0;
    dl_iterate_phdr(count_named, search);
    if (search->named == 1 && search->holder_count < MOST_HOLDERS)
        search->holders[search->holder_count++] = search->name;
}

static bool needs_holder(const struct search *search, const struct dl_phdr_info *file) {
    for (const Elf64_Dyn *entry = dynamic_of(file); entry && entry->d_tag != DT_NULL; entry++)
        for (size_t n = 0; entry->d_tag == DT_NEEDED && n < search->holder_count; n++)
            if (text_equals(base_name(string_of(file, entry)), search->holders[n]))
                return true;
    return false;
}

static bool contains(const struct dl_phdr_info *file, uintptr_t address) {
    for (const Elf64_Phdr *each = file->dlpi_phdr; each < file->dlpi_phdr + file->dlpi_phnum; each++)
        if (each->p_type == PT_LOAD && address - (file->dlpi_addr + each->p_vaddr) < each->p_memsz)
            return true;
    return false;
}

static const struct known_file *row_of(const struct search *search, const struct dl_phdr_info *file) {
    uint64_t checksum = build_id_checksum(file), size = checksum ? 0 : constant_size(file);
    for (const struct known_file *row = search->rows; row < search->rows + search->count; row++) {
        if (row->constant_size != size)
            continue;
        checksum = checksum ? checksum : constant_checksum(file);
        if (row->checksum == checksum)
            return row;
    }
    return NULL;
}

static int note_loaded(struct dl_phdr_info *file, size_t size, void *context) {
    (void)size;
    struct search *search = context;
    const struct known_file *row = row_of(search, file);
    if (contains(file, (uintptr_t)caller_places))
        add_holder(search, file);
    if (row)
        search->state[row - search->rows] = LOADED;
    return 0;
}

static void forget(void *place) {
    *(volatile uintptr_t *)place = 0;
}

static void note_place(const struct search *search, size_t index, uintptr_t place) {
    for (size_t n = index; n < search->count; n++) {
        const struct known_file *row = &search->rows[n];
        if (row->same_as != index || search->state[row->support] == ABSENT)
            continue;
        void *handle = (void *)(place + row->dso_handle);
        if (row->is_program || (row->dso_handle && __cxa_atexit && !__cxa_atexit(forget, &caller_places[n], handle))) {
            caller_places[n] = place;
            has_known_callers = true;
        }
    }
}

static int note_holder(struct dl_phdr_info *file, size_t size, void *context) {
    (void)size;
    struct search *search = context;
    bool is_first = !search->seen++;
    const struct known_file *row = is_first || needs_holder(search, file) ? row_of(search, file) : NULL;
    if (!row || search->state[row - search->rows] == HOLDS_US)
        return 0;
    if (row->is_program ? is_first : needs_holder(search, file)) {
        search->state[row - search->rows] = HOLDS_US;
        note_place(search, (size_t)(row - search->rows), file->dlpi_addr + row->start);
        if (!row->is_program)
            add_holder(search, file);
    }
    return 0;
}

void find_known_callers(const struct known_file *rows, size_t count) {
    struct search search;
    search.rows = rows;
    search.count = count;
    search.holder_count = 0;
    for (size_t n = 0; n < count; n++)
        ((volatile uint8_t *)search.state)[n] = ABSENT;
    if (!dl_iterate_phdr)
        return;
    dl_iterate_phdr(note_loaded, &search);
    size_t before;
    do {
        before = search.holder_count;
        search.seen = 0;
        dl_iterate_phdr(note_holder, &search);
    } while (search.holder_count != before);
}
