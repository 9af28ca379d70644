// musl has no LD_AUDIT, so the preloaded module also does what it can of the audit module's work.

#include <dlfcn.h>

#include "app/copies.h"
#include "app/start.h"
#include "children/children.h"
#include "children/next.h"
#include "overlay/overlay.h"

static __typeof__(&dlopen) next_dlopen;

// musl runs the constructors of the preloaded libraries first, in their order, and gives them no arguments.
__attribute__((constructor)) static void on_load(void) {
    const char **environment = (const char **)environ;
    if (!environment)
        return;
    set_up(environment);
    if ((uintptr_t)environment > (uintptr_t)__builtin_frame_address(0)) // it is still the kernel's
        use_program_copy(&settings, arguments_before(environment), environment);
    hide_additions(&additions, environment);
}

// musl's dlopen does not ask who called it, as glibc's does.
EXPORT void *dlopen(const char *path, int flags) {
    if (!next_dlopen)
        next_dlopen = find_next("dlopen", DEFAULT_VERSION);
    const struct copy *copy = path ? library_copy(&settings, path) : NULL;
    return next_dlopen(copy ? copy->copy : path, flags);
}
