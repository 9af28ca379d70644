#include "text.h"

size_t text_length(const char *text) {
    return length_before(text, "");
}

size_t length_before(const char *text, const char *stops) {
    size_t length = 0;
    for (; text[length]; length++)
        for (const char *stop = stops; *stop; stop++)
            if (text[length] == *stop)
                return length;
    return length;
}

const char *after_prefix(const char *text, const char *prefix) {
    for (; *prefix; text++, prefix++)
        if (*text != *prefix)
            return NULL;
    return text;
}

const char *base_name(const char *path) {
    const char *name = path;
    for (; *path; path++)
        if (*path == '/')
            name = path + 1;
    return name;
}

bool text_equals(const char *one, const char *other) {
    const char *rest = after_prefix(one, other);
    return rest && !*rest;
}

bool text_contains(const char *text, const char *part) {
    for (; *text; text++)
        if (after_prefix(text, part))
            return true;
    return !*part;
}

bool is_control(char letter) {
    return (unsigned char)letter < ' ' || letter == '\x7f';
}
