#include "memory.h"

#include "bytes.h"
#include "output.h"
#include "system.h"
#include "text.h"

enum { ARENA_BYTES = 16 * PAGE }; // enough for most folders; only the pages in use cost anything

void *allocate(size_t size) {
    static _Alignas(uintptr_t) char first_arena[ARENA_BYTES];
    static char *next;
    static size_t left;
    if (!next) {
        next = first_arena;
        left = sizeof first_arena;
    }
    size = (size + sizeof(uintptr_t) - 1) / sizeof(uintptr_t) * sizeof(uintptr_t);
    if (size > left) {
        left = size + ARENA_BYTES;
        next = map_memory(left);
    }
    if (!next) {
        write_text(STDERR_FILENO, MESSAGE_PREFIX "out of memory\n");
        exit_process(EXIT_LAUNCHER_FAILED);
    }
    left -= size;
    next += size;
    return next - size;
}

char *first_bytes(const char *text, size_t length) {
    char *copy = allocate(length + 1);
    append_bytes(copy, text, length);
    return copy;
}

char *join(const char *const *parts) {
    size_t length = 0;
    for (const char *const *part = parts; *part; part++)
        length += text_length(*part);
    char *joined = allocate(length + 1), *end = joined;
    for (; *parts; parts++)
        end = append_text(end, *parts);
    return joined;
}

const char *decimal(size_t number) {
    char *digit = (char *)allocate(sizeof "18446744073709551615") + sizeof "18446744073709551615" - 1;
    do {
        *--digit = (char)('0' + number % 10);
        number /= 10;
    } while (number);
    return digit;
}

size_t list_length(const char *const *list) {
    size_t length = 0;
    while (list[length])
        length++;
    return length;
}

const char **concatenate(const char *const *first, const char *const *second) {
    const char **list = (const char **)allocate((list_length(first) + list_length(second) + 1) * sizeof *list);
    const char **end = list;
    while (*first)
        *end++ = *first++;
    while (*second)
        *end++ = *second++;
    return list;
}
