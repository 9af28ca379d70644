#include "folder.h"

#include "app/files.h"
#include "app/memory.h"
#include "app/output.h"
#include "paths.h"
#include "system.h"
#include "text.h"

static const char *own_path(const char *executed) {
    char *path = allocate(PATH_MAX + 1);
    if (system_call(SYS_readlink, (long)OWN_PROGRAM, (long)path, PATH_MAX) > 0)
        return path;
    return real_path(executed); // a chroot may have no /proc
}

bool is_for_the_loader(const char *folder) {
    for (const char *const *part = LIST(":", ";", "$ORIGIN", "$LIB", "$PLATFORM", "${"); *part; part++)
        if (text_contains(folder, *part))
            return false;
    for (; *folder; folder++)
        if (is_control(*folder))
            return false;
    return true;
}

const char *find_folder(const char *executed, const struct settings *settings) {
    const char *path = own_path(executed);
    if (!path || *path != '/')
        fail(JOIN("cannot find the folder of ", executed));
    const char *folder = first_bytes(path, (size_t)(base_name(path) - 1 - path));
    if (!is_for_the_loader(folder))
        fail("the loader cannot take a path with a colon, a semicolon or a $TOKEN in it; move this folder");
    if (text_length(folder) > settings->longest_folder)
        fail(JOIN("the loader cannot take a path this long; move this folder to one of at most ",
                  decimal(settings->longest_folder), " bytes"));
    for (size_t n = 0; n < settings->required_count; n++) {
        const char *required = JOIN(folder, "/", settings->required[n]);
        if (!is_readable(required))
            fail(JOIN(required, " cannot be read" RENEW));
    }
    return folder;
}

// Where a module compares the bytes as it loads the copy, the launcher has only to warn, and need not read them too.
static bool is_as_hardened(const struct copy *copy) {
    struct identity stock = identify(copy->stock.path);
    bool is_compared_later = copy->use != EXECUTED && !*copy->library_path;
    return is_compared_later && stock.size == copy->stock.size && stock.changed == copy->changed &&
           identify(copy->kept).size == stock.size;
}

bool check_copy(const struct copy *copy, bool is_thorough) {
    if ((is_thorough || !is_as_hardened(copy)) && !has_same_bytes(copy->stock.path, copy->kept))
        warn(JOIN(copy->shown, " has changed since it was hardened, so it is used as it is", RENEW));
    else if (!is_readable(copy->copy))
        warn(JOIN("the copy of ", copy->shown, " cannot be read, so it is used as it is", RENEW));
    else
        return true;
    return false;
}
