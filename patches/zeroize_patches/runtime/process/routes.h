// The definitions that the exports hide. They are found at the first call, which can come before the constructor.
#pragma once

#include "heap/blocks.h"
#include "process/exports.h"
#include "symbols/symbols.h"
#include "system.h"

#define HIDDEN __attribute__((visibility("hidden")))

#define AS_ROUTE(name, ...) ROUTE_##name,
enum route { EXPORTS(AS_ROUTE) LOOKED_UP(AS_ROUTE) ROUTE_COUNT };
#define EXPORT_COUNT ROUTE_malloc

// It has a page to itself, which the constructor seals: a writable pointer that `free` jumps through helps an exploit.
struct __attribute__((aligned(PAGE))) routes {
    struct allocator allocator; // all NULL unless one file has all four functions
    void (*fast_free)(void *);  // glibc's free, once its blocks are known to be the only ones
    size_t free_rwlock;         // the highest first word of a read-write lock that nobody holds
    void *next[ROUTE_COUNT];
    uintptr_t file[ROUTE_COUNT]; // the base of the file that has each
    // For a module that is bound to glibc's allocator while the program uses another.
    struct allocator deep_allocator;
    // Those that the program itself uses.
    void *(*first_malloc)(size_t);
    void (*first_free)(void *);
    uintptr_t first_free_file;
    bool is_first_sigaction;
    const bool *is_single_threaded; // NULL before glibc 2.32
    struct dl_phdr_info own_file, c_library;
    size_t first_file_count; // those that the process started with, which are never closed
    bool has_free_hook, is_ready;
};
extern HIDDEN struct routes routes;

void find_routes(void);
void seal_routes(void);
const char *route_name(enum route route);

static inline void need_routes(void) {
    if (!__atomic_load_n(&routes.is_ready, __ATOMIC_ACQUIRE))
        find_routes();
}

static inline bool is_glibc(void) {
    return routes.next[ROUTE_gnu_get_libc_version];
}

#define NEXT(name) (need_routes(), (__typeof__(name) *)routes.next[ROUTE_##name])

// Calls `change` while the file's symbols can be written, if they can be.
void change_symbols(const struct dl_phdr_info *file, void (*change)(const struct symbol_table *));
