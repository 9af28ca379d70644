/* `vault LIBRARY SCENARIO` uses a library that keeps its keys on the heap. */
#define _GNU_SOURCE
#include "vault.h"

#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "try_read.h"

static void *library;
#define CALL(name) ((__typeof__(&name))dlsym(library, #name))
#define WHEN(name) if (!strcmp(words[2], name))

/* Of the mapping that holds an address: `dd` is left out of core dumps, and `lo` is locked. */
static void show_flags(const char *who, const void *place) {
    char line[512];
    int is_there = 0;
    FILE *maps = fopen("/proc/self/smaps", "r");
    for (char *start, *end; fgets(line, sizeof line, maps);) {
        if (sscanf(line, "%p-%p ", &start, &end) == 2) is_there = start <= (char *)place && (char *)place < end;
        if (is_there && !strncmp(line, "VmFlags:", 8))
            printf("%s%s%s\n", who, strstr(line, " dd") ? " dd" : "", strstr(line, " lo") ? " lo" : "");
    }
    fclose(maps);
}

static void *churn(void *seed) { return (void *)CALL(churns)((long)seed, 4000); }

int main(int count, char **words) {
    setvbuf(stdout, NULL, _IONBF, 0);
    if (!(library = dlopen(words[1], RTLD_LAZY))) return puts(dlerror()), 1;
    WHEN("read") {
        catch_faults();
        for (int way = 0; way < WAYS; way++)
            for (size_t size = 64; size < 1 << 24; size *= 64) {
                char *key = CALL(make_key)(way, size);
                size_t alignment = way == BY_MEMALIGN ? 4096 : way == BY_ALIGNED_NEW ? 256 : 16;
                printf("%ld %d %s\n", CALL(use_key)(key, size), (size_t)key % alignment == 0, try_read(key + size - 1));
            }
    }
    WHEN("results") {
        void *key = CALL(make_key)(BY_MALLOC, 64);
        char *text = CALL(describe)(key);
        printf("%s %ld\n", text, CALL(stays)(key)), free(text);
    }
    WHEN("own_thread") printf("%ld\n", CALL(in_a_thread)(CALL(make_key)(BY_NEW, 64)));
    WHEN("crossing") {
        void (*volatile by_pointer)(void *) = free;
        void *key = CALL(make_key)(BY_MALLOC, 400);
        printf("%d\n", malloc_usable_size(key) >= 400);
        printf("%ld\n", CALL(use_key)(key = realloc(key, 300000), 400));
        free(key), by_pointer(CALL(make_key)(BY_CALLOC, 64));
        CALL(drop)(strdup("the program's own"));
        printf("%ld\n", CALL(grows_a_string)());
    }
    WHEN("wiped") {
        void *first = CALL(make_key)(BY_MALLOC, 400), *second = CALL(make_key)(BY_MALLOC, 400);
        CALL(drop)(first), free(second);
        printf("%ld %ld\n", CALL(holds_nothing)(first, 400), CALL(holds_nothing)(second, 400));
    }
    WHEN("twice") {
        void *key = CALL(make_key)(BY_MALLOC, 64);
        CALL(drop)(key), CALL(drop)(key);
    }
    WHEN("too_large") {
        for (int way = BY_MALLOC; way <= BY_MEMALIGN; way++) printf("%p\n", CALL(make_key)(way, 1UL << 62));
        errno = 0, CALL(make_key)(BY_MALLOC, 1UL << 45), printf("%d\n", errno == ENOMEM);
    }
    WHEN("flags") {
        void *key = CALL(make_key)(BY_MALLOC, 64);
        show_flags("parent", key);
        if (!fork()) show_flags("child", key), _exit(0);
        wait(NULL);
    }
    WHEN("threads") {
        pthread_t threads[4];
        for (long n = 0; n < 4; n++) pthread_create(&threads[n], NULL, churn, (void *)n);
        for (int n = 0, status; n < 20; n++) { /* a child must not find a lock held */
            if (!fork()) alarm(20), _exit(CALL(churns)(n, 100));
            wait(&status), printf("%d", status);
        }
        for (long n = 0, wrong; n < 4; n++) pthread_join(threads[n], (void **)&wrong), printf(" %ld", wrong);
    }
    WHEN("closed") {
        void *key = CALL(make_key)(BY_MALLOC, 64);
        CALL(keep_until_exit)();
        printf("%d\n", dlclose(library)), free(key), free(malloc(10));
    }
}
