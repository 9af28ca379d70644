/* Reaches depth.c through dlopen alone. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "depth.h"
#include "residue.h"

#define FIND(name) ((__typeof__(name) *)dlsym(library, #name))
static void *library;

static void load(const char *name) {
    library = dlopen(name, RTLD_LAZY);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }
}

/* A thread's first call is where thread-local storage is made, with every argument register live. */
static void first_calls(void) {
    __typeof__(recursive_doubles) *doubles = FIND(recursive_doubles);
    __typeof__(variadic) *longs = FIND(variadic);
    SHOW("%a", MEASURE(doubles, R_DOUBLE)(200, .1, .2, .3, .4, .5, .6, .7, .8));
    SHOW("%ld", MEASURE(longs, R_WORD)(8, 1L, 2L, 3L, 4L, 5L, 6L, 7L, 8L));
}

SCENARIO(loaded_late) {
    load("libdepth.so");
    report_loaded_libraries();
    first_calls();
}

static pthread_barrier_t turn;

static void *older_thread(void *unused) {
    char headroom[8192]; /* for the copy of the arguments that a measured call makes */
    __asm__ volatile("" : : "r"(headroom) : "memory");
    pthread_barrier_wait(&turn);
    first_calls();
    pthread_barrier_wait(&turn);
    pthread_barrier_wait(&turn);
    return NULL;
}

SCENARIO(thread_outlives_the_library) {
    pthread_t thread;
    pthread_barrier_init(&turn, NULL, 2);
    pthread_create(&thread, NULL, older_thread, NULL);
    load("libdepth.so");
    report_loaded_libraries();
    pthread_barrier_wait(&turn);
    pthread_barrier_wait(&turn);
    SHOW("%d", dlclose(library));
    SHOW("%d", dlopen("libdepth.so", RTLD_LAZY | RTLD_NOLOAD) != NULL);
    pthread_barrier_wait(&turn);
    pthread_join(thread, NULL);
}

SCENARIO(reloaded) {
    long sum = 0, mapped = 0;
    /* More rounds than a process has thread-specific keys. */
    for (int n = 0; n < 1200; n++) {
        load("libdepth.so");
        sum += FIND(recursive)(20);
        dlclose(library);
        if (n == 10) mapped = mapped_kib();
    }
    report_figure("growth_kib", mapped_kib() - mapped);
    SHOW("%ld", sum);
    scenario_loaded_late();
}

/* glibc's reserve of static thread-local storage is small, and many libraries must share it. */
SCENARIO(many_copies) {
    scenario_loaded_late();
    for (int n = 0; n < 40; n++) {
        char name[32];
        sprintf(name, "libdepth.so.%d", n);
        load(name);
        first_calls();
    }
}
