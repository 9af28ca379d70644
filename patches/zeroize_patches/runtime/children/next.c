#include "next.h"

#include <stddef.h>

extern const char file_start[] __asm__("__ehdr_start") __attribute__((visibility("hidden")));

struct search {
    const char *name, *own_path;
    enum version version;
    uint32_t hash;
    void *address;
};

static int search_file(struct dl_phdr_info *file, size_t size, void *context) {
    (void)size;
    struct search *search = context;
    if (!search->own_path) {
        search->own_path = file->dlpi_addr == (uintptr_t)file_start ? file->dlpi_name : NULL;
        return search->own_path && !search->name;
    }
    struct symbol_table table = symbols_of(file);
    const Elf64_Sym *symbol = find_symbol(&table, search->name, search->hash, search->version);
    search->address = symbol ? address_of(&table, symbol) : NULL;
    return symbol != NULL;
}

void *find_next(const char *name, enum version version) {
    struct search search = {name, NULL, version, gnu_hash(name), NULL};
    dl_iterate_phdr(search_file, &search);
    return search.address;
}

const char *own_module_path(void) {
    struct search search = {0};
    dl_iterate_phdr(search_file, &search);
    return search.own_path;
}
