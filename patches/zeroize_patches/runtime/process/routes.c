#include "process/routes.h"

#include "process/allocator.h"
#include "process/code.h"
#include "process/offsets.h"
#include "text.h"

_Static_assert(offsetof(struct routes, allocator.cache_key) == ROUTES_CACHE_KEY &&
                   offsetof(struct routes, fast_free) == ROUTES_FAST_FREE &&
                   offsetof(struct routes, free_rwlock) == ROUTES_FREE_RWLOCK &&
                   offsetof(struct routes, next) == ROUTES_NEXT && sizeof(struct routes) == PAGE,
               "");

struct routes routes;
extern HIDDEN const Elf64_Ehdr own_header __asm__("__ehdr_start");

#define AS_FIELD(name, ...) char name##_[sizeof #name];
#define AS_TEXT(name, ...) #name,
#define AS_OFFSET(name, ...) offsetof(struct names, name##_),
// Offsets, since the loader would have to relocate pointers in every process.
static const struct names {
    EXPORTS(AS_FIELD) LOOKED_UP(AS_FIELD)
} names = {EXPORTS(AS_TEXT) LOOKED_UP(AS_TEXT)};
static const uint16_t name_offsets[] = {EXPORTS(AS_OFFSET) LOOKED_UP(AS_OFFSET)};

static bool is_old(enum route route) {
    return route == ROUTE_old_pthread_cond_wait || route == ROUTE_old_pthread_cond_timedwait;
}

const char *route_name(enum route route) {
    return (const char *)&names + name_offsets[route] + (is_old(route) ? sizeof "old_" - 1 : 0);
}

struct search {
    uint32_t hashes[ROUTE_COUNT];
    bool is_past_us, has_sigaction;
};

static void note_first_definitions(struct search *search, const struct symbol_table *table, bool is_ours) {
    if (!routes.first_malloc)
        routes.first_malloc = find_address(table, "malloc");
    if (!routes.first_free) {
        routes.first_free = find_address(table, "free");
        routes.first_free_file = table->base;
    }
    if (!search->has_sigaction) {
        search->has_sigaction = find_address(table, "sigaction");
        routes.is_first_sigaction = is_ours;
    }
}

// Called for each file, in the order of the loader's own search.
static int search_file(struct dl_phdr_info *file, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    struct symbol_table table = symbols_of(file);
    bool is_ours = file->dlpi_addr == (uintptr_t)&own_header;
    note_first_definitions(search, &table, is_ours);
    routes.first_file_count++;
    if (is_ours)
        routes.own_file = *file;
    // Another copy of this module, from another folder, is passed by.
    if (!search->is_past_us || find_address(&table, "zeroize_rewrite_wipes_signal_frames")) {
        search->is_past_us |= is_ours;
        return 0;
    }
    for (enum route route = 0; route < ROUTE_COUNT; route++) {
        if (routes.next[route])
            continue;
        enum version version = is_old(route) ? OLD_VERSION : DEFAULT_VERSION;
        const Elf64_Sym *symbol = find_symbol(&table, route_name(route), search->hashes[route], version);
        if (symbol) {
            routes.file[route] = table.base;
            routes.next[route] = address_of(&table, symbol);
        }
    }
    if (!routes.c_library.dlpi_phdr && find_address(&table, "__errno_location") && find_address(&table, "abort")) {
        routes.c_library = *file;
        routes.is_single_threaded = find_address(&table, "__libc_single_threaded");
    } else if (find_address(&table, "__free_hook")) {
        routes.has_free_hook = true;
    }
    return 0;
}

void change_symbols(const struct dl_phdr_info *file, void (*change)(const struct symbol_table *)) {
    struct symbol_table table = symbols_of(file);
    for (const Elf64_Phdr *segment = file->dlpi_phdr; segment < file->dlpi_phdr + file->dlpi_phnum; segment++) {
        uintptr_t start = file->dlpi_addr + segment->p_vaddr;
        if (segment->p_type != PT_LOAD || (uintptr_t)table.symbols - start >= segment->p_memsz)
            continue;
        long first = (long)(start / PAGE * PAGE), size = (long)(start % PAGE + segment->p_memsz);
        long access = PROT_READ | (segment->p_flags & PF_X ? PROT_EXEC : 0);
        if (segment->p_flags & PF_W) {
            change(&table);
        } else if (!system_call(SYS_mprotect, first, size, access | PROT_WRITE)) {
            change(&table);
            system_call(SYS_mprotect, first, size, access);
        }
    }
}

// An export that hides nothing is withdrawn, or it would hide a plugin's own, such as its operator delete.
static void withdraw_exports(const struct symbol_table *table) {
    for (enum route route = 0; route < EXPORT_COUNT; route++) {
        const char *name = route_name(route);
        Elf64_Sym *symbol = routes.next[route] ? NULL : find_symbol(table, name, gnu_hash(name), DEFAULT_VERSION);
        if (symbol)
            symbol->st_value = 0;
    }
}

// No other thread can be running, since pthread_create is among the exports.
void find_routes(void) {
    struct search search;
    search.is_past_us = search.has_sigaction = false;
    for (enum route route = 0; route < ROUTE_COUNT; route++)
        search.hashes[route] = gnu_hash(route_name(route));
    dl_iterate_phdr(search_file, &search);
    note_unwind_tables();
    change_symbols(&routes.own_file, withdraw_exports);
    choose_allocator();
    routes.free_rwlock = is_glibc(); // glibc's low bit only tells who had it last
    __atomic_store_n(&routes.is_ready, true, __ATOMIC_RELEASE);
}

void seal_routes(void) {
    system_call(SYS_mprotect, (long)&routes, sizeof routes, PROT_READ);
}
