/* A replacement allocator with no malloc_usable_size, whose block headers would mislead glibc's. */
#include <stddef.h>
#include <string.h>

static _Alignas(16) unsigned char arena[1 << 26];
static size_t used;

void *malloc(size_t size) {
    size_t *block = (size_t *)(arena + __atomic_fetch_add(&used, (size + 31) & -16, __ATOMIC_RELAXED));
    block[0] = size, block[1] = 1ul << 40;
    return block + 2;
}

void *calloc(size_t count, size_t size) { return malloc(count * size); }
void free(void *block) {}

void *realloc(void *block, size_t size) {
    size_t old = block ? ((size_t *)block)[-2] : 0;
    return memcpy(malloc(size), block, old < size ? old : size);
}
