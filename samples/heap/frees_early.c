/* Its constructor runs before a preloaded library's, and the process's first `free` is the one inside dlerror. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void early(void) {
    const char *message = dlsym(RTLD_DEFAULT, "no_such_symbol") ? 0 : dlerror();
    if (!message || !strstr(message, "no_such_symbol")) abort();
}
