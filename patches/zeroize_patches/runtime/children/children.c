#include "children.h"

#include <stdlib.h>

#include "app/environment.h"
#include "app/memory.h"
#include "next.h"
#include "system.h"
#include "text.h"

// A child of vfork that executes a program leaves its mappings to the parent, so they are only for a huge environment.
enum { MOST_ON_STACK = 2 * PAGE };

struct settings settings;
struct additions additions;
static const char *module_path;
static char *(*next_getenv)(const char *);

void set_up(const char **environment) {
    find_next_starters();
    find_next_shell_callers();
    next_getenv = find_next("getenv", DEFAULT_VERSION);
    const char *path = own_module_path(), *folder = path ? folder_of_module(path) : NULL;
    if (!folder)
        return;
    read_settings(own_settings(), &settings);
    place_in_folder(&settings, folder);
    plan_additions(&settings, folder, environment, &additions);
    // musl, which takes the token as it is, passes over a missing module in silence.
    module_path = text_contains(path, "/$PLATFORM/") ? NULL : path;
}

// glibc's loader begins with a call of this kind, so no filter that lets the child start can forbid it.
bool can_load_modules(void) {
    return !module_path || !system_call(SYS_access, (long)module_path, R_OK, 0);
}

void with_room(size_t size, void (*use)(void *room, void *context), void *context) {
    void *room = size <= MOST_ON_STACK ? __builtin_alloca(size) : map_memory(size);
    use(room, context);
    if (room && size > MOST_ON_STACK)
        system_call(SYS_munmap, (long)room, (long)size, 0);
}

// A run-time still gets the default that it needs, such as PYTHONMALLOC, where that is hidden from its environment.
EXPORTED char *getenv(const char *name) {
    if (!next_getenv) // a resolver may even ask before this module is relocated
        return &environ && environ ? (char *)variable((const char **)environ, name) : NULL;
    const char *value = next_getenv(name);
    for (size_t n = 0; !value && n < additions.count; n++)
        if (additions.each[n].is_hidden && text_equals(additions.each[n].name, name))
            value = additions.each[n].value;
    return (char *)value;
}
