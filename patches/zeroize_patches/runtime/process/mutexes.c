// Tells whether locking a mutex will wait, by looking at it. To try the lock would be a call that the program can see.
#include "process/hooks.h"

#include <pthread.h>

#pragma weak pthread_getcpuclockid // in libpthread before glibc 2.34

enum {
    MUSL_LOCK_WORD = 1,
    MUSL_OWNER_BITS = 0x3FFFFFFF, // of that word
    CLOCK_KIND_BITS = 3,
};

// The kernel names a thread's clock by the complement of its id, and so this needs no system call.
static int own_id(void) {
    clockid_t clock;
    return pthread_getcpuclockid && !pthread_getcpuclockid(pthread_self(), &clock) ? ~(clock >> CLOCK_KIND_BITS) : 0;
}

struct cleanup before_lock(struct call *call) {
    const pthread_mutex_t *mutex = (const pthread_mutex_t *)call->arguments[0];
    const int *word = is_glibc() ? &mutex->__data.__lock : (const int *)mutex + MUSL_LOCK_WORD;
    int lock = __atomic_load_n(word, __ATOMIC_RELAXED);
    int owner = is_glibc() ? __atomic_load_n(&mutex->__data.__owner, __ATOMIC_RELAXED) : lock & MUSL_OWNER_BITS;
    return lock && (!owner || owner != own_id()) ? before_wait(call) : NO_CLEANUP;
}
