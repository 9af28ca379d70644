#include "children/children.h"

// `app` marks this module to be initialised first, so that no other constructor sees the additions.
__attribute__((constructor)) static void on_load(int count, const char **arguments, const char **environment) {
    (void)count, (void)arguments;
    set_up(environment);
    hide_additions(&additions, environment);
    // Only one file can come first. Before glibc 2.34 that is libpthread, and another constructor may have called
    // setenv.
    if (environ && (const char **)environ != environment)
        hide_additions(&additions, (const char **)environ);
}
