/* Reads memory as a bug in the program would, and says what came of it. */
#pragma once
#include <setjmp.h>
#include <signal.h>
#include <stddef.h>

static __thread sigjmp_buf recover;
static void on_fault(int number, siginfo_t *info, void *context) { siglongjmp(recover, info->si_code); }

static inline void catch_faults(void) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, NULL), sigaction(SIGBUS, &action, NULL);
}

static inline const char *try_read(const void *place) {
    int code = sigsetjmp(recover, 1);
    if (!code) return *(const volatile char *)place, "readable";
    return code == SEGV_PKUERR ? "SEGV_PKUERR" : "another fault";
}
