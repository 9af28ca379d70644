#include "bytes.h"

#include <stdint.h>

#include "text.h"

typedef uint64_t __attribute__((aligned(1), may_alias)) word;

char *append_text(char *end, const char *text) {
    return append_bytes(end, text, text_length(text));
}

char *append_bytes(char *end, const char *text, size_t length) {
    while (length--)
        *end++ = *text++;
    *end = '\0';
    return end;
}

bool bytes_equal(const void *one, const void *other, size_t size) {
    const word *first = one, *second = other;
    size_t at = 0;
    for (; size - at >= 4 * sizeof(word); at += 4 * sizeof(word), first += 4, second += 4)
        if ((first[0] ^ second[0]) | (first[1] ^ second[1]) | (first[2] ^ second[2]) | (first[3] ^ second[3]))
            return false;
    for (; at < size; at++)
        if (((const uint8_t *)one)[at] != ((const uint8_t *)other)[at])
            return false;
    return true;
}

const char *find_entry(const char *list, const char *entry) {
    for (;; list++) {
        const char *rest = after_prefix(list, entry);
        if (rest && (!*rest || *rest == ':'))
            return list;
        list += length_before(list, ":");
        if (!*list)
            return NULL;
    }
}
