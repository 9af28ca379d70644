/* Releases blocks in each way that an allocator has, and prints how many words of the secret each way leaves.
   With an argument it makes seeded calls in four threads instead, and checks every live byte. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "secret.h"

#if defined JEMALLOC
#include <jemalloc/jemalloc.h>
#define ALLOCATE(size) mallocx(size, 0)
#define RESIZE(block, size) rallocx(block, size, 0)
#define RELEASE(block) dallocx(block, 0)
#define RELEASE_SIZED(block, size) sdallocx(block, size, 0)
#elif defined MIMALLOC
#include <mimalloc.h>
#define ALLOCATE mi_malloc
#define RESIZE mi_realloc
#define RELEASE mi_free
#define RELEASE_SIZED mi_free_size
#else
#include <gperftools/tcmalloc.h>
#define ALLOCATE tc_malloc
#define RESIZE tc_realloc
#define RELEASE tc_free
#define RELEASE_SIZED tc_free_sized
#endif

void delete_sized(void *, size_t) __asm__("_ZdlPvm");
void delete_array(void *) __asm__("_ZdaPv");

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d\n", __LINE__), exit(1)))

static size_t words(const void *block, size_t from, size_t to) {
    size_t count = 0;
    for (size_t n = from / 8; n < to / 8; n++)
        count += ((const volatile unsigned long *)block)[n] == SECRET;
    return count;
}

/* A neighbour keeps the block's pages in use, and the block from growing in place. */
static void *secret(size_t size) {
    void *block = ALLOCATE(size);
    CHECK(block && ALLOCATE(size));
    secret_to_memory(block, size / 8);
    return block;
}

static size_t left_by_move(void *block, size_t size, void *moved, size_t new_size) {
    size_t kept = size < new_size ? size : new_size;
    CHECK(words(moved, 0, kept) == kept / 8);
    size_t left = words(block, moved == block ? kept : 0, size);
    RELEASE(moved);
    return left;
}

#define WAY(name, ...) \
    do { \
        size_t left = 0; \
        for (size_t size = 96; size < 500000; size *= 6) { \
            void *volatile block = secret(size); \
            left += (__VA_ARGS__); \
        } \
        printf("%s %zu\n", name, left); \
    } while (0)

static void ways(void) {
    WAY("release", RELEASE(block), words(block, 0, size));
    WAY("sized", RELEASE_SIZED(block, size), words(block, 0, size));
    WAY("free", free(block), words(block, 0, size));
    WAY("delete", delete_sized(block, size), words(block, 0, size));
    WAY("delete[]", delete_array(block), words(block, 0, size));
    WAY("grow", left_by_move(block, size, RESIZE(block, 3 * size), 3 * size));
    WAY("shrink", left_by_move(block, size, RESIZE(block, size / 4), size / 4));
#ifndef MIMALLOC /* whose realloc leaves such an end until the block is released */
    WAY("trim", left_by_move(block, size, RESIZE(block, size / 16 * 15), size / 16 * 15));
#endif
    WAY("realloc", left_by_move(block, size, realloc(block, 3 * size), 3 * size));
    WAY("realloc-to-0", (void)!realloc(block, 0), words(block, 0, size));
#ifdef JEMALLOC
    WAY("realign", left_by_move(block, size, rallocx(block, size, MALLOCX_ALIGN(1 << 20)), size));
    WAY("xallocx", words(block, xallocx(block, size / 4, 0, 0), size));
#endif
}

static void *shuffle(void *seed) {
    enum { BLOCKS = 64 };
    unsigned state = (uintptr_t)seed;
    unsigned char *blocks[BLOCKS] = {0};
    size_t sizes[BLOCKS] = {0};
    for (int round = 0; round < 4000; round++) {
        int n = rand_r(&state) % BLOCKS;
        size_t old = sizes[n], size = 1 + rand_r(&state) % (4 << rand_r(&state) % 16);
        size = rand_r(&state) % 3 ? size : old + 1 + size % 32;
        for (size_t at = 0; at < old; at++)
            CHECK(blocks[n][at] == n + 1);
        if (!old) {
            blocks[n] = ALLOCATE(size);
        } else if (round % 5 == 0) {
#ifdef JEMALLOC /* a sized release corrupts the heap if a resize has left the block in another class */
            CHECK(sallocx(blocks[n], 0) == nallocx(old, 0));
            RELEASE_SIZED(blocks[n], old);
#else
            RELEASE(blocks[n]);
#endif
            size = 0;
        } else {
            CHECK(!RESIZE(blocks[n], (size_t)-1 / 2 - size));
            blocks[n] = RESIZE(blocks[n], size);
            for (size_t at = 0; at < old && at < size; at++)
                CHECK(blocks[n][at] == n + 1);
        }
        memset(blocks[n], n + 1, sizes[n] = size);
    }
    return NULL;
}

static void flags(void) {
#ifdef JEMALLOC
    unsigned arena, found;
    size_t size = sizeof arena;
    CHECK(!mallctl("arenas.create", &arena, &size, NULL, 0));
    int chosen = MALLOCX_ARENA(arena) | MALLOCX_TCACHE_NONE | MALLOCX_ZERO | MALLOCX_ALIGN(256);
    char *block = mallocx(8, chosen);
    for (size_t bytes = 9; bytes < 3000000; bytes += bytes / 3) {
        block = rallocx(block, bytes, chosen);
        CHECK(!((uintptr_t)block % 256) && !block[0] && !memcmp(block, block + 1, bytes - 1));
        CHECK(!mallctl("arenas.lookup", &found, &size, &block, sizeof block) && found == arena);
    }
#endif
}

int main(int count, char **arguments) {
    pthread_t threads[4];
    if (count == 1) {
        ways();
        return 0;
    }
    for (uintptr_t n = 0; n < 4; n++)
        CHECK(!pthread_create(threads + n, NULL, shuffle, (void *)(n + atoi(arguments[1]))));
    for (int n = 0; n < 4; n++)
        CHECK(!pthread_join(threads[n], NULL));
    flags();
    return puts("intact") < 0;
}
