// Walks up a stack by the unwind tables, to show that all of it is one chain of calls.
//
// An address says nothing: a fibre's stack may be an array in a frame of the thread's, with live frames below it. But
// a walk from that fibre ends at its first function, or is led downwards, and never reaches the thread's first.
#pragma once

#include "process/hooks.h"
#include "process/thread.h"

struct frame {
    uintptr_t rip, rsp;
    const uintptr_t *rbp; // where its value is, since that may be a secret; or NULL
    uintptr_t callee;     // an address in the function that the walk came from, or 0
    bool is_interrupted;  // so rip is no return address
    uint16_t entry;       // where the last step was cached
};

static inline struct frame caller_of(const struct call *call) {
    return (struct frame){call->return_address, (uintptr_t)(call + 1), &call->rbp, 0, false, 0};
}

// Goes to the caller, or from a signal's handler to the code that it interrupted on the same stack. It reads only
// between rsp and `limit`, and fails if the caller's frame is not there.
bool step_up(struct frame *frame, uintptr_t limit);
// Whether the frames lead up to the stack's first function.
bool reaches_root(struct frame *frame, const struct stack *stack);

void forget_unwind_rules(void);
// The address that a fibre's first function returns to.
extern HIDDEN uintptr_t fibre_exit;
