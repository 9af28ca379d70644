// A module that is opened with RTLD_DEEPBIND looks in the C library before it looks in this one. So from the first such
// call on, the C library's own symbols lead to our exports. That reaches the module's constructors, its dependencies
// and its lazy binding, and leaves dlopen its real caller, from whom it takes the search path.
#include "app/copies.h"
#include "children/children.h"
#include "process/allocator.h"
#include "process/signals.h"

#include <dlfcn.h>

static bool is_redirected;

static void redirect(const struct symbol_table *libc, const char *name, uintptr_t to) {
    Elf64_Sym *symbol = find_symbol(libc, name, gnu_hash(name), DEFAULT_VERSION);
    if (symbol && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC)
        __atomic_store_n(&symbol->st_value, to - libc->base, __ATOMIC_RELAXED);
}

static void redirect_symbols(const struct symbol_table *libc) {
    struct symbol_table own = symbols_of(&routes.own_file);
    // Where another library stands between, the module must still pass that by.
    for (enum route route = 0; route < EXPORT_COUNT; route++) {
        const char *name = route_name(route);
        void *export = routes.file[route] == libc->base ? find_address(&own, name) : NULL;
        if (export)
            redirect(libc, name, (uintptr_t)export);
    }
    if (routes.deep_allocator.measure) {
        redirect(libc, "free", (uintptr_t)deep_free);
        redirect(libc, "realloc", (uintptr_t)deep_realloc);
    }
    is_redirected = true;
}

// musl has no LD_AUDIT to do this.
static void lead_to_copy(uintptr_t *path) {
    const struct copy *copy = *path ? library_copy(&settings, (const char *)*path) : NULL;
    if (copy)
        *path = (uintptr_t)copy->copy;
}

struct cleanup before_dlopen(struct call *call) {
    static bool is_busy;
    if (!is_glibc())
        lead_to_copy(&call->arguments[0]);
    if (!(call->arguments[1] & RTLD_DEEPBIND) || !is_glibc())
        return NO_CLEANUP;
    // One thread must not take the right to write away from another.
    while (!is_redirected && __atomic_exchange_n(&is_busy, true, __ATOMIC_ACQUIRE))
        __asm__ volatile("pause");
    if (!is_redirected)
        change_symbols(&routes.c_library, redirect_symbols);
    __atomic_store_n(&is_busy, false, __ATOMIC_RELEASE);
    if (!is_redirected || routes.file[ROUTE_sigaction] != routes.c_library.dlpi_addr)
        give_up_signal_frames();
    return NO_CLEANUP;
}

// The new namespace has a C library of its own.
struct cleanup before_dlmopen(struct call *call) {
    (void)call;
    give_up_signal_frames();
    return NO_CLEANUP;
}

struct cleanup before_dlclose(struct call *call) {
    (void)call;
    forget_unwind_rules();
    return NO_CLEANUP;
}
