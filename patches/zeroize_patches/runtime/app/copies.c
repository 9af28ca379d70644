#include "copies.h"

#include "text.h"

bool has_copies(const struct settings *settings, enum use use) {
    for (size_t n = 0; n < settings->copy_count; n++)
        if (settings->copies[n].use == use)
            return true;
    return false;
}

const struct copy *copy_of(const struct settings *settings, enum use use, const struct identity *file) {
    for (size_t n = 0; n < settings->copy_count; n++)
        if (settings->copies[n].use == use && is_known_file(file, &settings->copies[n].stock))
            return &settings->copies[n];
    return NULL;
}

static bool is_untouched(const struct copy *copy) {
    struct identity stock = identify(copy->stock.path);
    return stock.is_stamped && stock.changed == copy->changed && stock.size == copy->stock.size;
}

bool is_usable(const struct copy *copy) {
    return (!*copy->kept || is_untouched(copy) || has_same_bytes(copy->stock.path, copy->kept)) &&
           is_readable(copy->copy);
}

const struct copy *library_copy(const struct settings *settings, const char *path) {
    if (!text_contains(path, "/") || !has_copies(settings, LOADED))
        return NULL;
    struct identity file = identify(path);
    const struct copy *copy = copy_of(settings, LOADED, &file);
    return copy && is_usable(copy) ? copy : NULL;
}
