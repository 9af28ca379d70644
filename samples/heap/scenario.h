/* For programs that play `PROGRAM SCENARIO [N...]`, and then wait to be searched. */
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#include "secret.h"

#define CHECK(fact) ((fact) ? (void)0 : (printf("line %d: %s\n", __LINE__, #fact), exit(1)))
#define WHEN(name) if (!strcmp(words[1], #name)) name(), finish();

static long first, second;

static void read_arguments(int count, char **words) {
    first = count > 2 ? atol(words[2]) : 0, second = count > 3 ? atol(words[3]) : 0;
    setvbuf(stdout, 0, _IONBF, 0);
}

INLINE long raw_call(long number, long a, long b, long c) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}

/* Without the C library, whose ways to wait would wipe the stack. */
INLINE void finish(void) {
    char byte;
    raw_call(SYS_write, 1, (long)"done\n", 5);
    raw_call(SYS_exit_group, raw_call(SYS_read, 0, (long)&byte, 1), 0, 0);
}

INTERNAL void leave_secret(size_t depth) {
    unsigned long key[8 + depth / 8];
    secret_to_memory(key, 8);
}
