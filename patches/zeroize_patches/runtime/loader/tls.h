// Starts a program again with other settings, where glibc could not run it with an audit module.
//
// With such a module, glibc lays out thread-local storage before it loads the libraries, and then treats theirs as if
// they came from dlopen. Storage at a fixed place must fit in a reserve, which a tunable enlarges. Any other is made by
// malloc on first use, which never ends if it belongs to malloc itself. We find out as each library is mapped, when
// none of the program's code has run, and start again with a larger reserve or, if that cannot help, without LD_AUDIT.
#pragma once

#include <link.h>

#include "app/settings.h"

struct start {
    const char **environment;  // the kernel's
    const struct copy *mapped; // the program's copy, if that lies over the stock program
};

void check_tls(const struct link_map *map, const struct start *start);
// The digits of the last tuning in a value of GLIBC_TUNABLES, or NULL. It also gives their value.
char *find_tuning(const char *tunables, size_t *size);
// It fails, and changes nothing, if the size has too many digits.
bool write_tuning(char *digits, size_t size);
