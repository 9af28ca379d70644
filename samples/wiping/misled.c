#include "misled.h"

#include <setjmp.h>
#include <stdarg.h>

#include "secret.h"

INTERNAL long dig(void) {
    LEAK(20000);
    return 1;
}

/* What an inner call left in the buffer's place lasts until the dig is over. */
INTERNAL long dig_below_a_buffer(long is_deep) {
    volatile char buffer[768];
    long result = is_deep ? dig() : 0;
    for (unsigned n = 0; n < sizeof buffer; n++) buffer[n] = 1;
    return result + buffer[0];
}

long calls_back_then_digs(void (*callback)(void), long is_deep) {
    callback();
    return dig_below_a_buffer(is_deep) + 1;
}

static jmp_buf landing;

INTERNAL long descend(long levels) {
    LEAK(512);
    volatile long kept = levels;
    if (levels == 1) _longjmp(landing, 1);
    return levels ? descend(levels - 1) + kept : 0;
}

long jumps_out_of_recursion(long levels) {
    if (!_setjmp(landing)) return descend(levels);
    LEAK(4096); /* over the first of the frames that were passed */
    return -1;
}

long jumps_out_for_each(int count, ...) {
    va_list levels;
    va_start(levels, count);
    for (volatile int left = count; left; left--)
        if (!_setjmp(landing)) descend(va_arg(levels, long));
    va_end(levels);
    return count;
}

long calls_back_below_rows(void (*callback)(void), long words) {
    callback();
    volatile unsigned long rows[words];
    secret_to_memory(rows, words);
    callback();
    return words;
}

#define MAYBE(name, next) \
    INTERNAL long name(long is_deep) { \
        LEAK(4096); \
        return is_deep ? next + 1 : 0; \
    }
MAYBE(third, dig())
MAYBE(second, third(is_deep))
long digs_through_three_marks(long is_deep) { return is_deep ? second(is_deep) + 1 : 0; }
