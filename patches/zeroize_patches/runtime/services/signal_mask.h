// The thread's mask as the kernel has it: a bit for each signal.
#pragma once

#include <signal.h>

#include "system.h"

#define ALL_SIGNALS UINT64_MAX

static inline uint64_t all_signals_but(int signal) {
    return ~(UINT64_C(1) << (signal - 1));
}

// Gives the old one.
static inline uint64_t set_signal_mask(uint64_t mask) {
    system_call_6(SYS_rt_sigprocmask, SIG_SETMASK, (long)&mask, (long)&mask, sizeof mask, 0, 0);
    return mask;
}
