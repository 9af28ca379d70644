#include "sharing.h"

#include <dlfcn.h>
#include <pthread.h>

#include "hooks.h"
#include "lifetime.h"
#include "regions.h"
#include "stack_pool.h"

#pragma weak dl_iterate_phdr
#pragma weak dlopen
#pragma weak pthread_atfork
// glibc's, whose pthread_atfork is linked into each caller.
int register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __asm__("__register_atfork")
    __attribute__((weak));

enum {
    // It changes with the layout of a domain. Files that do without keys have one of their own.
    MAGIC = 0x7A726401,
    KEYLESS_MAGIC = 0x7A726B01,
};

// The end of a file's added data, where the others look for it.
struct badge {
    uintptr_t seal;
    struct domain *domain;
};
extern struct badge badge __attribute__((visibility("hidden")));

void start_heap(void); // of --wipe-heap

struct search {
    struct domain *found;
    const char *own_name; // NULL if the loader does not list this file
};

static uintptr_t seal_of(const struct badge *place) {
    return (uintptr_t)place ^ (isolation_settings.keys == KEYS_OFF ? KEYLESS_MAGIC : MAGIC);
}

// A hardened file has added segments of code, data and constants, in this order.
static int look_for_domain(struct dl_phdr_info *file, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    const Elf64_Phdr *code = NULL;
    const Elf64_Phdr *variables = NULL;
    for (const Elf64_Phdr *load = file->dlpi_phdr; load < file->dlpi_phdr + file->dlpi_phnum; load++) {
        if (load->p_type != PT_LOAD)
            continue;
        if (code && code->p_flags == (PF_R | PF_X) && variables->p_flags == (PF_R | PF_W) && load->p_flags == PF_R) {
            const struct badge *theirs =
                (struct badge *)(file->dlpi_addr + variables->p_vaddr + variables->p_memsz) - 1;
            if (theirs == &badge)
                search->own_name = file->dlpi_name;
            else if (theirs->seal == seal_of(theirs))
                search->found = theirs->domain;
        }
        code = variables;
        variables = load;
    }
    return 0;
}

// Gives whether the loader lists this file.
static bool join_domain(void) {
    struct search search = {current_domain(), NULL};
    dl_iterate_phdr(look_for_domain, &search);
    domain_offset = (uintptr_t)search.found - (uintptr_t)&own_domain;
    badge.domain = search.found;
    atomic_thread_fence(memory_order_release);
    badge.seal = seal_of(&badge);
    // The program's own name is empty, and without dlopen there is no dlclose either.
    if (search.own_name && *search.own_name && dlopen)
        dlopen(search.own_name, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    return search.own_name != NULL;
}

// A child holds the secrets even if it never makes a call.
static void lock_after_fork(void) {
    if (register_atfork)
        register_atfork(NULL, NULL, lock_regions_again, NULL);
    else
        pthread_atfork(NULL, NULL, lock_regions_again);
}

void start_shared_domain(void) {
    retire_stacks(); // those of calls made before now have no key
    bool is_listed = join_domain();
    if (current_domain() == &own_domain) {
        own_domain.has_heap = is_listed;
        offer_hooks();
        lock_after_fork();
        found_domain();
    }
    check_key();
    prepare_first_call();
    unhook_own_slots(); // so that the next sees which allocator they lead to
    start_heap();
    dl_iterate_phdr(current_domain()->redirect, NULL);
}
