#include "lifetime.h"

#include "keys.h"
#include "services/messages.h"
#include "stack_pool.h"

// Of the library that `run` preloads, which sets `is_watched` once it has wrapped every signal handler.
void zeroize_rewrite_watch_domain_1(struct domain *domain, uint32_t key) __attribute__((weak));

#define FILTER_ADVICE "; under systemd, add SystemCallFilter=@pkey"

static void tell_watcher(struct domain *domain, uint32_t key) {
    if (zeroize_rewrite_watch_domain_1)
        zeroize_rewrite_watch_domain_1(domain, key);
}

void found_domain(void) {
    struct domain *domain = current_domain();
    system_call(SYS_madvise, (long)domain, offsetof(struct domain, key), MADV_WIPEONFORK);
    int key = isolation_settings.keys == KEYS_OFF ? NO_KEY : allocate_key();
    if (key == KEY_FILTERED && isolation_settings.keys == KEYS_REQUIRE)
        DIE("this library was hardened to require a memory protection key, which a seccomp filter keeps from "
            "it" FILTER_ADVICE);
    if (key == KEY_FILTERED)
        SAY("a seccomp filter keeps this library from using a memory protection key, so it is isolated without "
            "one" FILTER_ADVICE);
    if (key > 0) {
        domain->key = (uint32_t)key;
        domain->key_bits = (uint32_t)(PKEY_DISABLE_ACCESS | PKEY_DISABLE_WRITE) << 2 * key;
        tell_watcher(domain, domain->key);
    }
}

void check_key(void) {
    if (isolation_settings.keys == KEYS_REQUIRE && !current_domain()->key)
        DIE("this library was hardened to require a memory protection key, and none is available");
}

void prepare_first_call(void) {
    map_idle_stack();
    current_domain()->late_filter = NO_FILTER_SEEN;
}

void start_own_domain(void) {
    retire_stacks(); // those of calls made before now have no key
    found_domain();
    check_key();
    prepare_first_call();
}

void end_isolation(void) {
    struct domain *domain = current_domain();
    retire_stacks();
    uint32_t key = atomic_exchange(&domain->key, 0);
    if (!key)
        return;
    domain->is_watched = false;
    tell_watcher(NULL, key);
    free_key(key);
}
