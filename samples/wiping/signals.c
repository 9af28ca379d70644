#include "signals.h"

#include <alloca.h>
#include <stdarg.h>
#include <sys/syscall.h>

#include "secret.h"

/* No libc frame lies between the library and the signal's. */
INTERNAL long send(long process, long signal) {
    long result;
    LEAK(64);
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"((long)SYS_kill), "D"(process), "S"(signal)
                     : "rcx", "r11", "memory");
    return result;
}

long interrupted(long process, long signal) { return send(process, signal) + 1; }

long interrupted_at_depth(long process, long signal, long levels) {
    volatile long live = levels;
    long below = levels ? interrupted_at_depth(process, signal, levels - 1) : send(process, signal);
    return below + live;
}

long interrupted_under_alloca(long process, long signal, unsigned long bytes) {
    secret_to_memory(alloca(bytes), 1);
    return send(process, signal) + 2;
}

long brief(long a, long b, long c, long d, long e, long f, long g) { LEAK(16); return a + 3 * g; }

INTERNAL long descend(long levels) {
    volatile long live = levels;
    volatile unsigned long frame[100];
    secret_to_memory(frame, 1);
    secret_to_registers();
    long below = levels ? descend(levels - 1) : 0;
    return below + live;
}

long brief_recursion(long levels) { return descend(levels); }

long brief_variadic(int count, ...) {
    va_list arguments;
    long sum = 0;
    va_start(arguments, count);
    while (count--) sum = 3 * sum + va_arg(arguments, long);
    va_end(arguments);
    LEAK(16);
    return sum;
}
