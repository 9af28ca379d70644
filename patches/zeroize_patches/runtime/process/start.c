// The library that `run` preloads. It wipes memory as that dies, and makes no system call once the program runs:
//
//     allocator.c    a block that is freed or moved
//     waits.c        a thread's dead stack and scratch registers, before it waits
//     jumps.c        the frames that a longjmp leaves
//     signals.c      the frames of a signal and of its handler
//     threads.c      the stack and the variables of a thread that ends
#include "process/allocator.h"
#include "process/signals.h"
#include "process/stacks.h"

// Tells a hardened library, and `app`, that `free` here is this module's.
EXPORTED void zeroize_rewrite_wipes_heap(void);
void zeroize_rewrite_wipes_heap(void) {
}

__attribute__((constructor)) static void start(void) {
    need_routes();
    start_fast_free();
    seal_routes();
    start_first_stack();
    start_signals();
}
