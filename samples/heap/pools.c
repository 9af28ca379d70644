/* Pools of three kinds. The program prints how many words of the secret each leaves, and a sum of what it read back. */
#include <stdio.h>
#include <string.h>

#include "secret.h"

#ifndef VISIBLE
#define VISIBLE __attribute__((noinline))
#endif

enum { WORDS = 32 };
struct block {
    struct block *next;
    unsigned long size, words[WORDS];
};
struct pool {
    struct block *free;
    unsigned long size, released;
};
struct pool pool = {.size = sizeof(struct block)};

VISIBLE void fixed_put(struct block *block) {
    if (block)
        block->next = pool.free, pool.free = block;
}

VISIBLE void sized_put(struct pool *into, struct block *block, int size) {
    block->next = into->free, into->free = block, into->released += size;
}

/* It reads the block's header after the wipe. */
VISIBLE void measured_put(struct block *block) { block->next = pool.free, pool.free = block, pool.released += block->size; }

VISIBLE unsigned long block_size(const struct block *block) {
    secret_to_registers();
    return block->size;
}

VISIBLE unsigned long pool_size(const struct pool *of) { return of->size; }

static struct block blocks[4];

static int left(const volatile struct block *block) {
    int count = 0;
    for (int n = 0; n < WORDS; n++)
        count += block->words[n] == SECRET;
    return count;
}

/* gcc keeps these values in scratch registers, since it sees that the pool's functions leave them alone. */
VISIBLE double release_all(long a, long b, long c, long d, double x, double y, long size) {
    fixed_put(blocks);
    fixed_put(a ? NULL : blocks);
    a *= 3, x *= 2;
    sized_put(&pool, blocks + 1, size);
    b *= 5, y *= 3;
    measured_put(blocks + 2);
    return a + b + c * 7 + d * 11 + x + y;
}

int main(int count, char **arguments) {
    (void)arguments;
    for (int n = 0; n < 4; n++) {
        blocks[n].size = sizeof(struct block);
        secret_to_memory(blocks[n].words, WORDS);
    }
    double sum = release_all(count, count + 1, count + 2, count + 3, count + 0.5, count + 0.25,
                             (long)count << 40 | sizeof(struct block));
    printf("%d %d %d %d\n", left(blocks), left(blocks + 1), left(blocks + 2), left(blocks + 3));
    printf("%g %lu %d\n", sum, pool.released, pool.free->next->next == blocks);
}
