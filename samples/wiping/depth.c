#include "depth.h"

#include <alloca.h>
#include <stdarg.h>
#include <stdlib.h>

#include "secret.h"

/* Reading it after a call keeps the call a call, and shows whether the frame was wiped too early. */
#define LIVE(value) volatile long live = (value)

INTERNAL long descend(long levels) {
    LIVE(levels);
    LEAK(96);
    long below = levels ? descend(levels - 1) : 0;
    return below + live;
}

long recursive(long levels) { return descend(levels); }

INTERNAL long odd(long levels);

long mutually_recursive(long levels) {
    LIVE(levels);
    LEAK(40);
    long below = levels ? odd(levels - 1) : 0;
    return below + live;
}

INTERNAL long odd(long levels) {
    LIVE(3);
    LEAK(200);
    long below = levels ? mutually_recursive(levels - 1) : 0;
    return below + live;
}

static long step(long levels);
static long (*volatile next_step)(long) = step;

static long step(long levels) {
    LIVE(levels);
    LEAK(96);
    long below = levels ? next_step(levels - 1) : 0;
    return below + live;
}

long recursive_through_pointer(long levels) { return next_step(levels) + 1; }

INTERNAL long below_allocation(long a) { LEAK(1500); return a + 1; }

long allocates(unsigned long bytes) {
    secret_to_memory(alloca(bytes), bytes / 8);
    return below_allocation(bytes) + 1;
}

long allocates_in_loop(long rounds, unsigned long bytes) {
    long total = 0;
    for (long round = rounds; round > 0; round--) {
        volatile unsigned long words[round * bytes / 8];
        secret_to_memory(words, round * bytes / 8);
        total += sizeof words;
    }
    return total;
}

long allocates_aligned(unsigned long bytes, long b, long c, long d, long e, long f, long g, long h) {
    volatile unsigned long aligned[8] __attribute__((aligned(64)));
    secret_to_memory(aligned, 8);
    secret_to_memory(alloca(bytes), bytes / 8);
    return below_allocation(b + c + d + e + f) + 3 * g + 5 * h;
}

double recursive_doubles(long levels, double a, double b, double c, double d, double e, double f, double g, double h) {
    LIVE(levels);
    LEAK(96);
    double below = levels ? recursive_doubles(levels - 1, b, c, d, e, f, g, h, a)
                          : a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h;
    return below + live;
}

INLINE long weigh(int count, va_list arguments) {
    long sum = 0;
    for (int n = 1; n <= count; n++) sum += n * va_arg(arguments, long);
    return sum;
}

long variadic(int count, ...) {
    va_list arguments;
    va_start(arguments, count);
    long sum = weigh(count, arguments);
    va_end(arguments);
    return sum + descend(count);
}

/* A wipe that stops at the first clean stretch misses the bottom of this frame. */
long leaves_a_hole(void) {
    volatile unsigned long words[2500];
    secret_to_memory(words, 4);
    secret_to_memory(words + 2496, 4);
    return descend(0);
}

INTERNAL long very_deep(void) { LEAK(200000); return 2; }

long rarely_deep(int deep) {
    LIVE(1);
    LEAK(128);
    long below = deep ? very_deep() : 0;
    return below + live;
}

long shallow(long a) { LEAK(128); return a + 1; }

static int compare(const void *a, const void *b) {
    LEAK(6000);
    return *(const int *)a - *(const int *)b;
}

/* libc calls back into the library, under frames of its own. */
long sorts(int count) {
    int numbers[100];
    for (int n = 0; n < count; n++) numbers[n] = n * 37 % 101;
    qsort(numbers, count, sizeof *numbers, compare);
    return numbers[count / 2];
}

long pauses(pause_function *pause) {
    LIVE(5);
    LEAK(300);
    pause();
    return below_allocation(live) + live;
}

long pauses_in_recursion(long before, long after, pause_function *pause) {
    LIVE(before);
    LEAK(96);
    long below = before ? pauses_in_recursion(before - 1, after, pause) : (pause(), descend(after));
    return below + live;
}

long pauses_in_variadic(long after, pause_function *pause, int count, ...) {
    va_list arguments;
    va_start(arguments, count);
    LEAK(96);
    pause();
    long sum = weigh(count, arguments);
    va_end(arguments);
    return sum + descend(after);
}

static long listed_sign(long a) { LEAK(3000); return 3 * a; }
static long listed_derive(long levels) { return descend(levels) + 1; }
static long listed_wrap(long a, long b, long c, long d, long e, long f, long g, long h) {
    LEAK(500);
    return a + 3 * g + 5 * h;
}

int get_function_list(const struct function_list **list) {
    static const struct function_list functions = {3, listed_sign, listed_derive, listed_wrap};
    *list = &functions;
    return 0;
}

static long filled_sign(long a) { LEAK(4000); return 5 * a; }

void fill_function_list(struct function_list *list) {
    *list = (struct function_list){4, filled_sign, listed_derive, listed_wrap};
}
