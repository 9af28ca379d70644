#include "symbols/symbols.h"

#include "text.h"

enum { HIDDEN_VERSION = 0x8000 };

struct gnu_hashes {
    uint32_t bucket_count, first_symbol, filter_words, filter_shift;
    uint64_t filter[];
};

const Elf64_Phdr *find_segment(const struct dl_phdr_info *file, uint32_t type) {
    for (size_t n = 0; n < file->dlpi_phnum; n++)
        if (file->dlpi_phdr[n].p_type == type)
            return &file->dlpi_phdr[n];
    return NULL;
}

struct symbol_table symbols_of(const struct dl_phdr_info *file) {
    const Elf64_Phdr *dynamic = find_segment(file, PT_DYNAMIC);
    return read_symbol_table(file->dlpi_addr, dynamic ? (const Elf64_Dyn *)(file->dlpi_addr + dynamic->p_vaddr) : NULL);
}

// glibc has added the base to most tables' addresses, and musl to none.
void *table_address(uintptr_t base, const Elf64_Dyn *entry) {
    uintptr_t address = entry->d_un.d_ptr;
    return (void *)(address < base ? address + base : address);
}

struct symbol_table read_symbol_table(uintptr_t base, const Elf64_Dyn *dynamic) {
    struct symbol_table table = {.base = base};
    for (; dynamic && dynamic->d_tag != DT_NULL; dynamic++) {
        void *place = table_address(base, dynamic);
        if (dynamic->d_tag == DT_STRTAB)
            table.names = place;
        else if (dynamic->d_tag == DT_SYMTAB)
            table.symbols = place;
        else if (dynamic->d_tag == DT_GNU_HASH)
            table.gnu_hashes = place;
        else if (dynamic->d_tag == DT_HASH)
            table.old_hashes = place;
        else if (dynamic->d_tag == DT_VERSYM)
            table.versions = place;
    }
    return table;
}

uint32_t gnu_hash(const char *name) {
    uint32_t hash = 5381;
    for (; *name; name++)
        hash = hash * 33 + (uint8_t)*name;
    return hash;
}

static uint32_t old_hash(const char *name) {
    uint32_t hash = 0;
    for (; *name; name++) {
        hash = (hash << 4) + (uint8_t)*name;
        hash = (hash ^ (hash >> 24 & 0xF0)) & 0x0FFFFFFF;
    }
    return hash;
}

// Puts the symbol in `found` if it defines the name, and tells whether it also has the wanted version.
static bool consider(const struct symbol_table *table, uint32_t index, const char *name, enum version wanted,
                     Elf64_Sym **found) {
    Elf64_Sym *symbol = &table->symbols[index];
    if (symbol->st_shndx == SHN_UNDEF || !symbol->st_value || !text_equals(table->names + symbol->st_name, name))
        return false;
    *found = symbol;
    bool is_old = table->versions && table->versions[index] & HIDDEN_VERSION;
    return is_old == (wanted == OLD_VERSION);
}

Elf64_Sym *find_symbol(const struct symbol_table *table, const char *name, uint32_t hash, enum version wanted) {
    Elf64_Sym *found = NULL;
    const struct gnu_hashes *gnu = (const struct gnu_hashes *)table->gnu_hashes;
    if (gnu) {
        if (!gnu->bucket_count || !(gnu->filter[hash / 64 & (gnu->filter_words - 1)] >> hash % 64 & 1))
            return NULL;
        const uint32_t *buckets = (const uint32_t *)&gnu->filter[gnu->filter_words];
        for (uint32_t index = buckets[hash % gnu->bucket_count]; index; index++) {
            uint32_t link = buckets[gnu->bucket_count + index - gnu->first_symbol]; // the low bit ends the chain
            if (((link | 1) == (hash | 1) && consider(table, index, name, wanted, &found)) || link & 1)
                break;
        }
    } else if (table->old_hashes && table->old_hashes[0]) {
        const uint32_t *buckets = table->old_hashes + 2, *chains = buckets + table->old_hashes[0];
        uint32_t index = buckets[old_hash(name) % table->old_hashes[0]];
        while (index && !consider(table, index, name, wanted, &found))
            index = chains[index];
    }
    return found;
}

void *address_of(const struct symbol_table *table, const Elf64_Sym *symbol) {
    uintptr_t address = table->base + symbol->st_value;
    return ELF64_ST_TYPE(symbol->st_info) == STT_GNU_IFUNC ? ((void *(*)(void))address)() : (void *)address;
}

void *find_address(const struct symbol_table *table, const char *name) {
    const Elf64_Sym *symbol = find_symbol(table, name, gnu_hash(name), DEFAULT_VERSION);
    return symbol ? address_of(table, symbol) : NULL;
}
