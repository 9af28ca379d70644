/* What ordinary libraries do that a private stack must not disturb. */
#pragma once
#include <setjmp.h>

struct wide {
    long words[40];
};

long work(long a);
long calls(long (*callback)(void));
long calls_if_given(long (*callback)(void), long a);
long calls_in_a_loop(long (*callback)(void), long rounds);
long calls_with_nine(long (*callback)(long, long, long, long, long, long, long, long, long));
long calls_with_struct(long (*callback)(struct wide));
long calls_with_doubles(double (*callback)(int count, ...));
long lends_a_buffer(void (*fill)(char *buffer, int size));
long lends_through(char **place, long (*callback)(void));
long calls_the_program(long a);
long guards(long (*callback)(void));
void fails(void);
void jumps_to(jmp_buf place);
long start_worker(void);
long waits_for(int descriptor);
long calls_under_a_lock(long (*callback)(void));
long blocks(int signal);
long spins_until(volatile long *flag, const void **frame);
long sums(int count, ...);
