/* Calls that wait, or leave by another way than a return. */
#include "leaving.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "secret.h"

enum { DEEP = 20000, SHALLOW = 600 };
static volatile int sink;

INTERNAL void deep(void) { LEAK(DEEP); }
INTERNAL void shallow(void) { LEAK(SHALLOW); }

INTERNAL void recurse(int levels) {
    LEAK(200);
    if (levels)
        recurse(levels - 1);
    sink++;
}

INTERNAL long read_byte(int file) {
    char byte = 0;
    return read(file, &byte, 1) + byte;
}

long waits_after_fixed_depth(int file) {
    deep();
    return read_byte(file) + 1;
}

long waits_after_marks(int file, int levels, void (*between)(void)) {
    if (levels)
        recurse(levels);
    between();
    if (sink)
        shallow();
    return read_byte(file) + 1;
}

long waits_without_frame(int file, ...) {
    va_list list;
    va_start(list, file);
    int count = va_arg(list, int);
    while (count--)
        sink += va_arg(list, int);
    va_end(list);
    static char byte;
    deep();
    return read(file, &byte, 1) + 1;
}

long waits_below_alloca(int file, int size) {
    volatile char *room = __builtin_alloca(size);
    room[0] = 1;
    deep();
    return read_byte(file) + room[0];
}

long waits_by_last_jump(int file, char *byte) {
    deep();
    return read(file, byte, 1);
}

long waits_for_stream(FILE *stream) {
    deep();
    long first = getc(stream);
    return first + getc(stream);
}

void serves_for_ever(int file) {
    for (char byte;; sink = (int)read(file, &byte, 1))
        deep();
}

INTERNAL void fail(jmp_buf to, int levels) {
    LEAK(400);
    if (levels)
        fail(to, levels - 1);
    else if (sink >= 0)
        longjmp(to, 7);
    sink++;
}

void jumps_to_caller(jmp_buf to, int levels) {
    LEAK(300);
    if (levels)
        deep();
    fail(to, levels);
    sink++;
}

INTERNAL void fail_by_copy(jmp_buf to) {
    jmp_buf copy;
    memcpy(copy, to, sizeof copy);
    fail(copy, 2);
    sink++;
}

void jumps_by_copy(jmp_buf to) {
    fail_by_copy(to);
    sink++;
}

long catches_and_waits(int file) {
    jmp_buf here;
    volatile long kept = 1234;
    if (!setjmp(here))
        fail(here, 5);
    return kept + read_byte(file);
}

long yields(jmp_buf mine, jmp_buf yours) {
    volatile long kept = 4321;
    deep();
    if (!setjmp(mine))
        longjmp(yours, 1);
    return kept;
}

/* A coroutine that lives further down the same stack, while its starter waits. */
static jmp_buf starter, coroutine;
static volatile long answer;

static volatile int has_helper;

INTERNAL void yield_to(jmp_buf to) { longjmp(to, 1); }

INTERNAL void run_coroutine(void) {
    volatile long kept = 99;
    if (!setjmp(coroutine)) {
        if (has_helper)
            yield_to(starter);
        longjmp(starter, 1);
    }
    answer = kept;
    longjmp(starter, 2);
}

INTERNAL void start_coroutine(void) {
    volatile char gap[1 << 15];
    gap[0] = 0;
    run_coroutine();
    sink += gap[0];
}

long carves_coroutine(int file) {
    switch (setjmp(starter)) {
    case 0:
        start_coroutine();
        break;
    case 1:
        read_byte(file);
        longjmp(coroutine, 1);
    }
    return answer;
}

long carves_coroutine_with_helper(int file) {
    has_helper = 1;
    return carves_coroutine(file);
}

/* It too jumps far up from a function that has called setjmp, but nothing lives on below. */
INTERNAL void clean_up_and_pass_on(jmp_buf to) {
    jmp_buf here;
    if (setjmp(here))
        longjmp(to, 1);
    fail(here, 1);
}

INTERNAL void far_below(jmp_buf to) {
    LEAK(1500);
    clean_up_and_pass_on(to);
    sink++;
}

long passes_error_on_and_waits(int file) {
    jmp_buf here;
    if (!setjmp(here))
        far_below(here);
    deep();
    return read_byte(file) + 1;
}

void switches_context(ucontext_t *mine, ucontext_t *yours) {
    deep();
    swapcontext(mine, yours);
    sink++;
}

void ends_process(void) {
    deep();
    exit(0);
}
