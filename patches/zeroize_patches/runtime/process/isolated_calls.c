#include "process/isolated_calls.h"

#include "process/signals.h"

#include <pthread.h>
#include <signal.h>

#pragma weak pthread_detach // see threads.c

enum { LAST_SIGNAL = 64 };

HIDDEN char *watched_domains[KEYS];
HIDDEN uint32_t watched_key_bits;
static bool has_run_out, has_cancelled;

static uint32_t *field(char *domain, size_t offset) {
    return (uint32_t *)(domain + offset);
}

// Called by a file that has allocated a key for its domain, and with NULL before it frees the key.
EXPORTED void zeroize_rewrite_watch_domain_1(char *domain, uint32_t key);
void zeroize_rewrite_watch_domain_1(char *domain, uint32_t key) {
    need_routes();
    if (!is_glibc() || !routes.is_first_sigaction) // some handlers would come and go unseen
        return;
    watched_domains[key] = domain;
    if (!domain)
        return;
    give_up_signal_frames(); // the kernel's frame stays on the private stack, for the call to wipe
    __atomic_fetch_or(&watched_key_bits, *field(domain, DOMAIN_KEY_BITS), __ATOMIC_SEQ_CST);
    for (int number = 1; number <= LAST_SIGNAL; number++)
        adopt_handler(number);
    *field(domain, DOMAIN_IS_WATCHED) = !has_run_out;
}

void stop_watching_domains(void) {
    has_run_out = true;
    for (size_t key = 0; key < KEYS; key++) {
        char *domain = __atomic_load_n(&watched_domains[key], __ATOMIC_SEQ_CST);
        if (domain)
            *field(domain, DOMAIN_IS_WATCHED) = 0;
    }
}

static void *cancel_itself(void *unused) {
    NEXT(pthread_cancel)(pthread_self());
    adopt_handler(SIGNAL_CANCEL);
    adopt_handler(SIGNAL_SET_ID);
    __atomic_store_n(&has_cancelled, true, __ATOMIC_RELEASE);
    return unused;
}

// glibc installs its handler and sends the signal in one call. So a thread of ours first cancels itself.
struct cleanup before_cancel(struct call *call) {
    (void)call;
    give_up_signal_frames();
    pthread_t helper;
    if (!watched_key_bits || has_cancelled || NEXT(pthread_create)(&helper, NULL, cancel_itself, NULL))
        return NO_CLEANUP;
    // Not by joining, which would act on a request to cancel this thread.
    while (!__atomic_load_n(&has_cancelled, __ATOMIC_ACQUIRE))
        system_call(SYS_sched_yield, 0, 0, 0);
    pthread_detach(helper);
    return NO_CLEANUP;
}
