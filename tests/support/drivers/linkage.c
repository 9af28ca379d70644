#define _GNU_SOURCE
#include "linkage.h"

#include <dlfcn.h>
#include <pthread.h>

#include "residue.h"

SCENARIO(symbols) {
    SHOW("%ld", MEASURE(original, R_WORD)(1));
    SHOW("%ld", MEASURE(alias, R_WORD)(1));
    SHOW("%ld", MEASURE(weak_export, R_WORD)(1));
    SHOW("%ld", MEASURE(constructed, R_WORD)());
    unary *protected = dlsym(RTLD_DEFAULT, "protected_export");
    SHOW("%ld", MEASURE_AS("protected_export", protected, R_WORD)(1));
    Dl_info info;
    dladdr(protected, &info);
    SHOW("%s %d", info.dli_sname, info.dli_saddr == (void *)protected);
}

SCENARIO(versions) {
    SHOW("%ld", MEASURE(versioned, R_WORD)(1));
#ifdef __GLIBC__
    /* The header declares only the default version. */
    unary *first = dlvsym(RTLD_DEFAULT, "versioned", "V1"), *second = dlvsym(RTLD_DEFAULT, "versioned", "V2");
    if (first) /* mold's LTO drops it */
        SHOW("%ld", MEASURE_AS("versioned", first, R_UNDECLARED)(1));
    SHOW("%ld", MEASURE_AS("versioned", second, R_WORD)(1));
#endif
}

SCENARIO(ifunc) {
    SHOW("%ld", MEASURE(chosen_at_load, R_WORD)(1));
    SHOW("%ld", MEASURE(calls_chosen, R_WORD)(1));
    SHOW("%d", address_of_chosen() == chosen_at_load);
    SHOW("%d", address_of_chosen() == dlsym(RTLD_DEFAULT, "chosen_at_load"));
}

SCENARIO(pointer_identity) {
    unary *volatile first = original, *volatile second = alias;
    SHOW("%d", first == second);
    SHOW("%d", first == dlsym(RTLD_DEFAULT, "original"));
    SHOW("%d", first == address_in_code());
    SHOW("%d", first == address_in_data());
    SHOW("%d", first == exported_pointer);
    SHOW("%d %d", is_original(first), is_original(weak_export));
    SHOW("%d", address_of_protected() == dlsym(RTLD_DEFAULT, "protected_export"));
    SHOW("%d %d", is_private(address_of_private()), is_private(first));
    unary *from_code = address_in_code(), *from_data = address_in_data(), *private = address_of_private();
    SHOW("%ld", MEASURE(from_code, R_WORD)(1));
    SHOW("%ld", MEASURE(from_data, R_WORD)(1));
    /* No header declares this one, so rdx and the like may be kept. */
    SHOW("%ld", MEASURE(private, R_UNDECLARED)(1));
}

SCENARIO(interposition) {
    SHOW("%ld", MEASURE(interposable, R_WORD)(1));
    SHOW("%ld", MEASURE(calls_interposable, R_WORD)(1));
}

static void *count_twice(void *unused) { return thread_counter(), (void *)thread_counter(); }

SCENARIO(thread_locals) {
    pthread_t thread;
    void *counted;
    SHOW("%ld", MEASURE(thread_counter, R_WORD)());
    pthread_create(&thread, NULL, count_twice, NULL);
    pthread_join(thread, &counted);
    SHOW("%ld", (long)counted);
    SHOW("%ld", MEASURE(thread_counter, R_WORD)());
}
