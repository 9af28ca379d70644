// Looks names up in the files that the loader has mapped.
//
// dlsym cannot be used from `free`: it frees and allocates, and it changes what `dlerror` says, even when `dlerror` is
// the caller. It also passes over a definition that has only an old version, as those of glibc's debugging malloc have.
#pragma once

#include <elf.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>

struct symbol_table {
    uintptr_t base;
    const char *names;
    Elf64_Sym *symbols;
    const uint32_t *gnu_hashes, *old_hashes;
    const Elf64_Half *versions;
};

// Where a name has several versions: the one that a program is linked with today, or one that is kept for old ones.
enum version { DEFAULT_VERSION, OLD_VERSION };

const Elf64_Phdr *find_segment(const struct dl_phdr_info *file, uint32_t type);
// A file with no dynamic section gives a table with nothing in it.
struct symbol_table symbols_of(const struct dl_phdr_info *file);
struct symbol_table read_symbol_table(uintptr_t base, const Elf64_Dyn *dynamic);
void *table_address(uintptr_t base, const Elf64_Dyn *entry);

uint32_t gnu_hash(const char *name);
// The file's definition of the name, in another version if it lacks the wanted one; or NULL.
Elf64_Sym *find_symbol(const struct symbol_table *table, const char *name, uint32_t hash, enum version wanted);
// Runs the resolver of an IFUNC.
void *address_of(const struct symbol_table *table, const Elf64_Sym *symbol);
// The address of the default version, or NULL.
void *find_address(const struct symbol_table *table, const char *name);
