#include "memory.h"

#include "output.h"
#include "system.h"
#include "text.h"

void *allocate(size_t size) {
    void *memory = map_memory(size ? size : 1);
    if (!memory) {
        write_text(STDERR_FILENO, MESSAGE_PREFIX "out of memory\n");
        exit_process(EXIT_LAUNCHER_FAILED);
    }
    return memory;
}

char *first_bytes(const char *text, size_t length) {
    char *copy = allocate(length + 1);
    for (size_t at = 0; at < length; at++)
        copy[at] = text[at];
    return copy;
}

char *join(const char *const *parts) {
    size_t length = 0;
    for (const char *const *part = parts; *part; part++)
        length += text_length(*part);
    char *joined = allocate(length + 1), *end = joined;
    for (; *parts; parts++)
        for (const char *letter = *parts; *letter; letter++)
            *end++ = *letter;
    return joined;
}

static size_t list_length(const char *const *list) {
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
