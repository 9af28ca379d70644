// The loader takes a name from the first file in the library's scope that defines it. Each file that comes before the
// library there is already in its namespace, unless a filter brings it in. The library is bound as it loads, so no
// later file counts.
//
// The direct copy is mapped over the ordinary one, and not opened in its place, because only now is the namespace
// known, and because the loader must know the library as the same file when it is asked for it again.

#include "direct.h"

#include "app/bytes.h"
#include "app/environment.h"
#include "overlay/segments.h"
#include "symbols/symbols.h"
#include "text.h"

// Each name is hashed once for this many files. A dynamic section has about 30 entries.
enum { FILES_A_ROUND = 32, MOST_ENTRIES = 128 };

bool has_other_audit_module(const char **environment) {
    size_t count = 0;
    for (; *environment; environment++)
        for (const char *rest = value_in(*environment, "LD_AUDIT"); rest && *rest; rest++)
            count += *rest != ':' && (rest[1] == ':' || !rest[1]);
    return count > 1;
}

static const Elf64_Dyn *find_tag(const struct link_map *map, Elf64_Sxword tag) {
    for (const Elf64_Dyn *entry = map->l_ld; entry && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag)
            return entry;
    return NULL;
}

static bool may_bring_definitions(const struct link_map *map) {
    return find_tag(map, DT_FILTER) || find_tag(map, DT_AUXILIARY) || find_tag(map, DT_AUDIT) ||
           find_tag(map, DT_DEPAUDIT);
}

// A direct copy skips only the slots of the library's own global functions.
static bool defines_slot_name(const struct link_map *library, const Elf64_Rela *slots, size_t slot_count,
                              const struct symbol_table *files, size_t count) {
    struct symbol_table own = read_symbol_table(library->l_addr, library->l_ld);
    for (const Elf64_Rela *slot = slots; slot < slots + slot_count; slot++) {
        if (ELF64_R_TYPE(slot->r_info) != R_X86_64_JUMP_SLOT && ELF64_R_TYPE(slot->r_info) != R_X86_64_GLOB_DAT)
            continue;
        const Elf64_Sym *symbol = &own.symbols[ELF64_R_SYM(slot->r_info)];
        if (symbol->st_shndx == SHN_UNDEF || symbol->st_info != ELF64_ST_INFO(STB_GLOBAL, STT_FUNC))
            continue;
        const char *name = own.names + symbol->st_name;
        uint32_t hash = gnu_hash(name);
        for (size_t file = 0; file < count; file++)
            if (find_symbol(&files[file], name, hash, DEFAULT_VERSION))
                return true;
    }
    return false;
}

static bool defines_own_name(const struct link_map *library, const struct symbol_table *files, size_t count) {
    static const Elf64_Sxword tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    const Elf64_Dyn *relative = find_tag(library, DT_RELACOUNT); // these come first, and are most of the table
    for (size_t n = 0; n < sizeof tables / sizeof *tables; n++) {
        const Elf64_Dyn *table = find_tag(library, tables[n][0]), *size = find_tag(library, tables[n][1]);
        if (!table || !size)
            continue;
        const Elf64_Rela *slots = table_address(library->l_addr, table);
        size_t skipped = table->d_tag == DT_RELA && relative ? relative->d_un.d_val : 0;
        size_t total = size->d_un.d_val / sizeof *slots;
        if (skipped < total && defines_slot_name(library, slots + skipped, total - skipped, files, count))
            return true;
    }
    return false;
}

static bool may_be_interposed(const struct link_map *library) {
    if (may_bring_definitions(library))
        return true;
    for (const struct link_map *map = library->l_prev; map; map = map->l_prev)
        if (may_bring_definitions(map))
            return true;
    for (const struct link_map *map = library->l_prev; map;) {
        struct symbol_table files[FILES_A_ROUND];
        size_t count = 0;
        for (; map && count < FILES_A_ROUND; map = map->l_prev)
            files[count++] = read_symbol_table(map->l_addr, map->l_ld);
        if (defines_own_name(library, files, count))
            return true;
    }
    return false;
}

// dlmopen opens a path without asking the module, and so may have mapped the stock file. That has fewer segments.
static bool has_header_of(const struct link_map *library, const struct elf_file *direct) {
    const Elf64_Phdr *first = segment_of_type(direct, PT_LOAD);
    return first && !first->p_offset &&
           bytes_equal((const void *)(library->l_addr + first->p_vaddr), direct->header, sizeof *direct->header);
}

// Every segment is replaced, so that the process's maps name one file. So far the loader has written only to the
// dynamic section. The two files differ in nothing but some branches, so a segment that cannot be mapped may stay.
static void map_over(const struct link_map *library, const struct elf_file *direct) {
    const Elf64_Phdr *dynamic = segment_of_type(direct, PT_DYNAMIC);
    const Elf64_Phdr *holder = dynamic ? segment_at(direct, dynamic->p_vaddr) : NULL;
    if (!holder || library->l_addr + dynamic->p_vaddr != (uintptr_t)library->l_ld)
        return;
    size_t count = holder->p_flags & PF_W ? dynamic->p_filesz / sizeof(Elf64_Dyn) : 0;
    if (count > MOST_ENTRIES)
        return;
    volatile Elf64_Xword values[MOST_ENTRIES];
    for (size_t n = 0; n < count; n++)
        values[n] = library->l_ld[n].d_un.d_val;
    map_segments(direct, library->l_addr, 0);
    for (size_t n = 0; n < count; n++)
        library->l_ld[n].d_un.d_val = values[n];
}

void use_direct_copy(const struct link_map *library, const char *path) {
    if (may_be_interposed(library))
        return;
    struct elf_file direct;
    if (map_elf(path, &direct) && has_header_of(library, &direct))
        map_over(library, &direct);
    unmap_file(&direct.file);
}
