#include "paths.h"

#include "app/memory.h"
#include "system.h"
#include "text.h"

enum { MOST_LINKS = 40 }; // the kernel's limit

const char *real_path(const char *path) {
    if (*path != '/') {
        char *here = allocate(PATH_MAX);
        if (system_call(SYS_getcwd, (long)here, PATH_MAX, 0) < 0 || *here != '/')
            return NULL;
        path = JOIN(here, "/", path);
    }
    const char *resolved = ""; // the root
    for (int links = 0; *path;) {
        const char *name = first_bytes(path, length_before(path, "/"));
        path += *name ? text_length(name) : 1;
        if (text_equals(name, "..") && *resolved)
            resolved = first_bytes(resolved, (size_t)(base_name(resolved) - 1 - resolved));
        if (!*name || text_equals(name, ".") || text_equals(name, ".."))
            continue;
        const char *next = JOIN(resolved, "/", name);
        char *target = allocate(PATH_MAX + 1);
        long length = system_call(SYS_readlink, (long)next, (long)target, PATH_MAX);
        if (length == -EINVAL) { // not a link
            resolved = next;
            continue;
        }
        if (length < 0 || ++links > MOST_LINKS)
            return NULL;
        if (*target == '/')
            resolved = "";
        path = JOIN(target, path);
    }
    return *resolved ? resolved : "/";
}
