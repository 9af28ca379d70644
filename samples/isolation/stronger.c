/* Keeps its secret where --isolate and --wipe-heap are needed: on the stack during a call, and in freed blocks. */
#include "stronger.h"

#include <stdlib.h>
#include <string.h>

#include "secret.h"

enum { WORDS = 32 };

long hold(void (*during)(const void *)) {
    volatile unsigned long key[WORDS];
    secret_to_memory(key, WORDS);
    during((const void *)key);
    return key[0] == key[WORDS - 1];
}

long hold_with(long a, long b, long c, long d, long e, void (*during)(const void *), long g, long h) {
    return hold(during) + a + b + c + d + e + g * h;
}

/* Shows `during` a first value in `out`, then settles on another. The last byte is left as it was. */
unsigned char *derive(unsigned char *out, size_t size, void (*during)(const void *)) {
    if (!out) return out;
    memset(out, 0x11, size - 1);
    during(out);
    memset(out, 0x22, size - 1);
    return out;
}

static void *filled(size_t size) {
    unsigned long *block = malloc(size);
    secret_to_memory(block, size / 8);
    return block;
}

void free_secret(size_t size) { free(filled(size)); }

/* Whether what should survive the move did. The block behind keeps the first from growing in place. */
int resize_secret(size_t size, size_t new_size) {
    unsigned long *block = filled(size), *volatile behind = malloc(64);
    volatile unsigned long *moved = realloc(block, new_size);
    size_t kept = (size < new_size ? size : new_size) / 8;
    int intact = !kept || (moved[0] == moved[kept - 1] && moved[0]);
    while (kept) moved[--kept] = 0;
    free(behind);
    return intact;
}
