// The library that `run` preloads. It wipes memory as that dies, and that takes no system call:
//
//     allocator.c    a block that is freed or moved
//     waits.c        a thread's dead stack and scratch registers, before it waits
//     jumps.c        the frames that a longjmp leaves
//     signals.c      the frames of a signal and of its handler
//     threads.c      the stack and the variables of a thread that ends
//
// With ../children it also sees to it that a child is covered, whatever environment that is given.
#include "app/start.h"
#include "children/children.h"
#include "overlay/overlay.h"
#include "process/allocator.h"
#include "process/signals.h"
#include "process/stacks.h"

// Tells a hardened library, and `app`, that `free` here is this module's.
EXPORTED void zeroize_rewrite_wipes_heap(void);
void zeroize_rewrite_wipes_heap(void) {
}

// `app` marks this module to be initialised first, so that no other constructor sees the additions.
static void start_with_glibc(const char **environment) {
    set_up(environment);
    hide_additions(&additions, environment);
    // Only one file can come first. Before glibc 2.34 that is libpthread, and another constructor may have called
    // setenv.
    if (environ && (const char **)environ != environment)
        hide_additions(&additions, (const char **)environ);
}

// musl runs the constructors of the preloaded libraries first. It has no LD_AUDIT, so the program's copy is used here.
static void start_with_musl(const char **environment) {
    set_up(environment);
    if ((uintptr_t)environment > (uintptr_t)__builtin_frame_address(0)) // it is still the kernel's
        use_program_copy(&settings, arguments_before(environment), environment);
    hide_additions(&additions, environment);
}

// Only glibc gives a constructor these arguments.
__attribute__((constructor)) static void start(int count, const char **arguments, const char **environment) {
    (void)count, (void)arguments;
    need_routes();
    if (is_glibc())
        start_with_glibc(environment);
    else if (environ)
        start_with_musl((const char **)environ);
    start_fast_free();
    seal_routes();
    start_first_stack();
    start_signals();
}
