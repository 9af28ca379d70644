#include "keys.h"

#include <cpuid.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "domain.h"
#include "services/messages.h"
#include "services/signal_mask.h"
#include "system.h"

enum { EXTENDED_FEATURES = 7 };

static bool has_keys(void) {
    unsigned unused;
    unsigned features;
    return __get_cpuid_count(EXTENDED_FEATURES, 0, &unused, &unused, &features, &unused) && features & bit_OSPKE;
}

static bool is_filtered(void) {
    long mode = system_call(SYS_prctl, PR_GET_SECCOMP, 0, 0);
    return mode != 0 && mode != -EINVAL; // a kernel without seccomp gives this error, and only a filter another
}

static long new_key(void) {
    return system_call(SYS_pkey_alloc, 0, PKEY_DISABLE_ACCESS, 0);
}

// All that will be asked of the kernel. That no key is left is not the filter's doing.
static bool can_use_key(void) {
    long key = new_key();
    return key == -ENOSPC || (key > 0 && system_call_6(SYS_pkey_mprotect, 0, 0, PROT_NONE, key, 0, 0) == 0 &&
                              system_call(SYS_pkey_free, key, 0, 0) == 0);
}

// A filter cannot be read, and systemd's usual one kills for these calls, while a container's lets them through. So a
// child tries them. It runs no handler, dumps no core, and ends with no SIGCHLD, unseen by the program's own `wait`.
static bool passes_filter(void) {
    uint64_t mask = set_signal_mask(ALL_SIGNALS);
    long child = system_call_6(SYS_clone, CLONE_UNTRACED, 0, 0, 0, 0, 0); // a debugger would take it for a thread
    if (child == 0) {
        bool passes = system_call(SYS_prctl, PR_SET_DUMPABLE, 0, 0) == 0 && can_use_key();
        system_call(SYS_exit_group, !passes, 0, 0);
        __builtin_trap(); // the filter may refuse even that
    }
    int status = -1;
    if (child > 0)
        system_call_6(SYS_wait4, child, (long)&status, __WALL, 0, 0, 0);
    set_signal_mask(mask);
    return status == 0;
}

int allocate_key(void) {
    if (!has_keys())
        return NO_KEY;
    if (is_filtered() && !passes_filter())
        return KEY_FILTERED;
    long key = new_key();
    return key > 0 ? (int)key : NO_KEY;
}

// A filter that the program installs can only be seen now. The first to be seen is tried, and no later one.
bool may_ask_for_key(void) {
    struct domain *domain = current_domain();
    if (domain->late_filter == NO_FILTER_SEEN && is_filtered()) {
        bool passes = passes_filter();
        if (!passes && isolation_settings.keys == KEYS_REQUIRE)
            DIE("this library was hardened to require a memory protection key, which a new seccomp filter keeps from "
                "it");
        if (!passes)
            SAY("a new seccomp filter keeps this library from using its memory protection key, so what it maps from "
                "now on has none; allow pkey_mprotect");
        domain->late_filter = passes ? FILTER_PASSED : FILTER_FAILED;
    }
    return domain->late_filter != FILTER_FAILED;
}

void free_key(uint32_t key) {
    if (!is_filtered() || passes_filter()) // else the key is only lost
        system_call(SYS_pkey_free, key, 0, 0);
}
