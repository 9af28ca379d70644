/* Keeps a key on the heap, and hands out only a handle to it. */
#include "vault.h"

#include <malloc.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>

#include "secret.h"

namespace {

struct alignas(256) Aligned {
    char bytes[512];
};

void *(*volatile allocator)(size_t) = malloc;
unsigned long *kept;

void *allocate(int way, size_t size) {
    void *block = nullptr;
    switch (way) {
    case BY_MALLOC: return malloc(size);
    case BY_CALLOC: return calloc(size / 8, 8);
    case BY_REALLOC: return realloc(realloc(block, 24), size);
    case BY_MEMALIGN: return posix_memalign(&block, 4096, size) ? nullptr : block;
    case BY_NEW: return new char[size];
    case BY_ALIGNED_NEW: return new Aligned[size / sizeof(Aligned) + 1];
    case BY_POINTER: return allocator(size);
    case BY_STRDUP: return strdup(std::string(size, 'x').c_str());
    default: return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
}

__attribute__((destructor)) void forget() {
    if (kept) kept[0] = 0;
}

} // namespace

void *make_key(int way, size_t size) {
    unsigned long *key = (unsigned long *)allocate(way, size);
    if (key) secret_to_memory(key, size / 8);
    return key;
}

long use_key(const void *key, size_t size) {
    const unsigned long *words = (const unsigned long *)key;
    return words[0] && words[0] == words[size / 8 - 1];
}

long holds_nothing(const void *block, size_t size) {
    const char *bytes = (const char *)block;
    while (size > 16) /* the first bytes may be the allocator's */
        if (bytes[--size]) return 0;
    return 1;
}

void drop(void *block) { free(block); }
void keep_until_exit(void) { kept = (unsigned long *)make_key(BY_MALLOC, 64); }
char *describe(const void *key) { return strdup(use_key(key, 8) ? "a key" : "no key"); }
long stays(const void *key) { return use_key(key, 8) + 1; }

/* The first block is this file's, and the C++ library replaces it with larger ones of its own. */
long grows_a_string(void) {
    struct {
        char *start;
        size_t size, capacity, unused;
    } parts = {strcpy(new char[32], "laid out as inlined code does"), 29, 31};
    std::string &text = *(std::string *)&parts;
    for (int n = 0; n < 8; n++) text.append(text.c_str());
    long size = text.size();
    text.~basic_string();
    return size;
}

long in_a_thread(const void *key) {
    long result = 0;
    std::thread([&] { result = use_key(key, 8); }).join();
    return result;
}

long churns(unsigned seed, long rounds) {
    struct {
        unsigned char *block;
        size_t size;
    } held[64] = {};
    long wrong = 0;
    while (rounds--) {
        auto &one = held[rand_r(&seed) % 64];
        size_t size = rand_r(&seed) % (rand_r(&seed) % 50 ? 700 : 300000) + 1;
        unsigned char mark = &one - held + 1;
        wrong += one.block && (one.block[0] != mark || one.block[one.size - 1] != mark);
        if (rand_r(&seed) % 2) {
            one.block = (unsigned char *)realloc(one.block, size);
            wrong += one.size && one.block[(size < one.size ? size : one.size) - 1] != mark;
        } else {
            free(one.block);
            one.block = (unsigned char *)calloc(size, 1);
            wrong += one.block[0] || one.block[size - 1];
        }
        wrong += (size_t)one.block % 16 || malloc_usable_size(one.block) < size;
        memset(one.block, mark, one.size = size);
    }
    for (auto &one : held) free(one.block);
    return wrong;
}
