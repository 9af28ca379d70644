#include "folder.h"

#include "files.h"
#include "memory.h"
#include "output.h"
#include "system.h"
#include "text.h"

static const char *own_path(const char *executed) {
    char *path = allocate(PATH_MAX + 1);
    if (system_call(SYS_readlink, (long)"/proc/self/exe", (long)path, PATH_MAX) > 0)
        return path;
    return real_path(executed); // a chroot may have no /proc
}

static const char *decimal(size_t number) {
    char *digit = (char *)allocate(sizeof "18446744073709551615") + sizeof "18446744073709551615" - 1;
    do {
        *--digit = (char)('0' + number % 10);
        number /= 10;
    } while (number);
    return digit;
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

bool check_copy(const char *folder, const struct copy *copy) {
    if (!has_same_bytes(copy->stock, JOIN(folder, "/", copy->kept)))
        warn(JOIN(copy->shown, " has changed since it was hardened, so it is used as it is", RENEW));
    else if (!is_readable(JOIN(folder, "/", copy->copy)))
        warn(JOIN("the copy of ", copy->shown, " cannot be read, so it is used as it is", RENEW));
    else
        return true;
    return false;
}
