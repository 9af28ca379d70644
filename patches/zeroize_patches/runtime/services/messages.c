#include "messages.h"

#include "signal_mask.h"

void say(const char *line, size_t length) {
    system_call(SYS_write, STDERR_FILENO, (long)line, (long)length);
}

void die(const char *line, size_t length) {
    say(line, length);
    uint64_t signal = ~all_signals_but(SIGABRT); // an isolated call may have blocked it
    system_call_6(SYS_rt_sigprocmask, SIG_UNBLOCK, (long)&signal, 0, sizeof signal, 0, 0);
    system_call(SYS_kill, system_call(SYS_getpid, 0, 0, 0), SIGABRT, 0);
    __builtin_trap();
}
