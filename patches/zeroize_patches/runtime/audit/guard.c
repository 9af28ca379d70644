#include "guard.h"

#include "services/signal_mask.h"

extern Counter unwatched_calls; // the tracer reads it
static _Atomic long holder;     // of the lock. It names a process, since a fork leaves its holder behind.
static long open_calls;

// Gives whether the lock was taken from a thread of the parent.
static bool lock(void) {
    long process = system_call(SYS_getpid, 0, 0, 0);
    for (;;) {
        long seen = holder;
        if (seen == process)
            system_call(SYS_sched_yield, 0, 0, 0);
        else if (atomic_compare_exchange_strong(&holder, &seen, process))
            return seen != 0;
    }
}

static void set_executable(bool is_executable) {
    for (size_t number = 0; number < audit_settings.guarded_count; number++) {
        const struct pages *pages = &audit_settings.guarded[number];
        system_call(SYS_mprotect, (long)((uintptr_t)file_start + pages->offset), (long)pages->size,
                    (long)pages->protection | (is_executable ? PROT_EXEC : 0));
    }
}

static uint64_t count_open_calls(long step) {
    uint64_t mask = set_signal_mask(ALL_SIGNALS); // a handler that calls the library must not find the lock taken
    bool is_inherited = lock();                   // its holder may have counted, and not yet changed the pages
    bool was_open = open_calls != 0;
    open_calls += step;
    if (is_inherited || was_open != (open_calls != 0))
        set_executable(open_calls != 0);
    holder = 0;
    set_signal_mask(mask);
    return mask;
}

uint64_t open_code(void) {
    return count_open_calls(1);
}

void shut_code(void) {
    count_open_calls(-1);
}

void open_unwatched(void) {
    unwatched_calls++;
    open_code();
}

void shut_unwatched(void) {
    shut_code();
    unwatched_calls--;
}
