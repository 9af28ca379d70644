// Every handler runs in a frame of ours, which wipes the handler's frames and the kernel's. See handlers.S.
#pragma once

#include "process/frames.h"
#include "process/offsets.h"

#include <ucontext.h>

enum { SIGNAL_CANCEL = 32, SIGNAL_SET_ID = 33 }; // glibc's own, whose handlers it installs without `sigaction`

// It lies just below the kernel's frame, which starts with a return address and the context.
struct handler_frame {
    uintptr_t function, signal, info;
    uintptr_t top;      // the kernel's frame is to be wiped up to here, or 0 if it cannot be
    uintptr_t rsp;      // of the interrupted code
    uint64_t places;    // the thread's count as the handler started
    bool must_move;     // the kernel's frame lies just below the interrupted code's red zone
    bool is_switched;   // or it is the first on an alternate stack
    uintptr_t spare[2]; // the kernel's frame moves down into this structure
    uintptr_t return_address;
};

static inline ucontext_t *context_of(const struct handler_frame *frame) {
    return (ucontext_t *)(frame + 1);
}

static inline struct frame interrupted_frame(const struct handler_frame *frame) {
    const uintptr_t *registers = (const uintptr_t *)context_of(frame)->uc_mcontext.gregs;
    return (struct frame){registers[REG_RIP], registers[REG_RSP], &registers[REG_RBP], 0, true, 0};
}

extern HIDDEN const char handler_returns_here[];

void start_signals(void);
// From now on a signal's frame may stay as it is.
void give_up_signal_frames(void);
// Gives a thunk to a handler that was installed without one. Tells whether the signal has a handler.
bool adopt_handler(int number);
// Does so for glibc's handler of SIGNAL_SET_ID, which it installs with the first thread.
void adopt_set_id_handler(void);
