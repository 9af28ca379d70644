#include "environment.h"

#include "bytes.h"
#include "memory.h"
#include "text.h"

const char *value_in(const char *assignment, const char *name) {
    const char *rest = after_prefix(assignment, name);
    return rest && *rest == '=' ? rest + 1 : NULL;
}

const char *variable(const char **environment, const char *name) {
    for (; *environment; environment++)
        if (value_in(*environment, name))
            return value_in(*environment, name);
    return NULL;
}

const char **with_default(const char **environment, const char *name, const char *value) {
    if (variable(environment, name))
        return environment;
    return concatenate(environment, LIST(JOIN(name, "=", value)));
}

const char **with_first(const char **environment, const char *name, const char *entry) {
    // A name may come twice. musl's loader then reads the first, and glibc's the last.
    for (const char **each = environment; *each; each++) {
        const char *list = value_in(*each, name);
        if (list && !find_entry(list, entry))
            *each = JOIN(name, "=", entry, *list ? ":" : "", list);
    }
    return with_default(environment, name, entry);
}
