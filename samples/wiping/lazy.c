#include "lazy.h"

#include <stdarg.h>
#include <unistd.h>

#include "secret.h"

long dependency_binds(long a), dependency_goes_deep(long a);

long binds_libc(void) { LEAK(32); return getppid() > 0; }
long bound_late(long a) { LEAK(32); return a + 1; }
long binds_own_export(long a) { LEAK(32); return 2 * bound_late(a); }
long binds_in_dependency(long a) { LEAK(32); return 2 * dependency_binds(a); }
long uses_deep_dependency(long a) { LEAK(32); return 2 * dependency_goes_deep(a); }

/* A variadic function has no frame of ours above it, and wipes as it returns. */
long variadic_bound_late(long count, ...) {
    va_list more;
    va_start(more, count);
    long sum = 0;
    while (count--) sum += va_arg(more, long);
    va_end(more);
    LEAK(32);
    return sum;
}
long calls_variadic(long a) { LEAK(32); return 2 * variadic_bound_late(1, a); }
long variadic_calls_variadic(long count, ...) {
    va_list more;
    va_start(more, count);
    long last = 0;
    while (count--) last = va_arg(more, long);
    va_end(more);
    LEAK(32);
    return 2 * variadic_bound_late(1, last);
}
long jumps_to_variadic(long a) { secret_to_registers(); return variadic_bound_late(1, a); }
