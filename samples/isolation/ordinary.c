#include "ordinary.h"

#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <unistd.h>

#include "secret.h"

long work(long a) { LEAK(128); return a + 1; }
long calls(long (*callback)(void)) { volatile long live = 3; LEAK(128); return callback() + live; }
long calls_if_given(long (*callback)(void), long a) { return callback ? callback() + a : a; }

/* The call is the first instruction of its loop, and too short to be led elsewhere. */
long calls_in_a_loop(long (*callback)(void), long rounds) {
    long sum = 0;
    do sum += callback();
    while (--rounds);
    return sum;
}

long calls_with_nine(long (*callback)(long, long, long, long, long, long, long, long, long)) {
    LEAK(128);
    return callback(1, 2, 3, 4, 5, 6, 7, 8, 9) + 1;
}

long calls_with_struct(long (*callback)(struct wide)) {
    static struct wide value;
    for (int n = 0; n < 40; n++) value.words[n] = n * n;
    return callback(value) + 1;
}

long calls_with_doubles(double (*callback)(int count, ...)) {
    return callback(10, 1., 2., 3., 4., 5., 6., 7., 8., 9., 10.) + 1;
}

long lends_a_buffer(void (*fill)(char *buffer, int size)) {
    char buffer[64];
    fill(buffer, sizeof buffer);
    return buffer[0] + buffer[63];
}

long lends_through(char **place, long (*callback)(void)) {
    char buffer[] = "lent";
    *place = buffer;
    return callback() + 1;
}

long in_the_program(long) __attribute__((weak));
long calls_the_program(long a) { return in_the_program(a) + 1; }

/* As Lua does: an error inside a callback goes back to the call that made the callback. */
static jmp_buf guard;
long guards(long (*callback)(void)) { return setjmp(guard) ? -1 : callback() + 1; }
void fails(void) { longjmp(guard, 1); }
void jumps_to(jmp_buf place) { longjmp(place, 1); }

static void *idle(void *stop) {
    while (sleep(100) < 200) continue;
    return stop;
}

long start_worker(void) {
    pthread_t thread;
    return pthread_create(&thread, 0, idle, 0);
}

long waits_for(int descriptor) {
    char byte = 0;
    return read(descriptor, &byte, 1) + byte;
}

long calls_under_a_lock(long (*callback)(void)) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    long result = pthread_mutex_lock(&lock) + callback();
    return result + pthread_mutex_unlock(&lock);
}

long blocks(int signal) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, signal);
    return pthread_sigmask(SIG_BLOCK, &set, 0);
}

/* It waits in its own code, with the secret in its frame and in its registers. */
long spins_until(volatile long *flag, const void **frame) {
    volatile unsigned long key[8];
    secret_to_memory(key, 8);
    *frame = (const void *)key;
    register unsigned long held __asm__("r14") = SECRET;
    secret_to_registers();
    while (!*flag) __asm__ volatile("pause" : "+r"(held));
    return key[7] == held;
}

long sums(int count, ...) {
    va_list arguments;
    long sum = 0;
    va_start(arguments, count);
    while (count--) sum = 3 * sum + va_arg(arguments, long);
    va_end(arguments);
    LEAK(64);
    return sum;
}
