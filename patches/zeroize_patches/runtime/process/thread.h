// What the module knows of the calling thread. All of it starts as zero, which means that nothing is known.
#pragma once

#include "process/routes.h"

struct stack {
    uintptr_t low;
    uintptr_t root; // rsp before the call of the stack's first function
};

struct thread {
    uintptr_t place_rsp, place_rip; // what setjmp saved last, until a longjmp goes there
    uint64_t places;                // how many were ever saved
    struct stack own;
    uintptr_t mapped_low;     // the first thread's stack grows as it is used
    struct stack fibre;       // the last one from makecontext that it switched to
    struct stack signal;      // the last alternate stack that a handler ran on
    uintptr_t suspended_slot; // holds `suspended_value` while frames that a longjmp left may be resumed
    uintptr_t suspended_value;
    uint32_t handlers; // running now
    bool is_on_fibre;  // no switch away from `fibre` has been seen
    bool has_coroutines_below, has_supplied_stack;
};
extern HIDDEN _Thread_local struct thread thread __attribute__((tls_model("initial-exec")));

static inline bool is_within(const struct stack *stack, uintptr_t address) {
    return address >= stack->low && address < stack->root;
}
