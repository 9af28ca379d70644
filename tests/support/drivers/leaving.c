/* Runs each call on a stack of its own, and counts the secret there at the moment when the call waits or has left. */
#define _GNU_SOURCE
#include "leaving.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "residue.h"

enum { STACK = 1 << 18, FILE_NUMBER = 77 };
static char *stack;
static ucontext_t home, fibre, parked;
static jmp_buf back, inside;
static long result;

static void look(void) { report_memory("secret", stack, STACK); }

/* Stands in for the C library's. It first puts all the registers on the stack, as a signal during the wait would. */
ssize_t read(int file, void *buffer, size_t size) {
    if (file != FILE_NUMBER)
        return syscall(SYS_read, file, buffer, size);
    *(char *)buffer = 5;
    kill(getpid(), SIGUSR1);
    swapcontext(&parked, &home);
    return (ssize_t)size;
}

static void ignore(int signal) { (void)signal; }

static void start(void (*call)(void)) {
    signal(SIGUSR1, ignore);
    if (!stack)
        stack = mmap(NULL, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    getcontext(&fibre);
    fibre.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK};
    fibre.uc_link = &home;
    makecontext(&fibre, call, 0);
    swapcontext(&home, &fibre);
}

static void resume(void) {
    swapcontext(&home, &parked);
    SHOW("%ld", result);
}

#define WAITS(name, call) \
    static void name(void) { result = call; } \
    SCENARIO_OF(name, start(name), look(), resume())
#define LEAVES(name, call) \
    static void name(void) { \
        if (!(result = setjmp(back))) \
            call; \
    } \
    SCENARIO_OF(name, start(name), look(), SHOW("%ld", result))
#define SCENARIO_OF(name, ...) \
    SCENARIO(name) { __VA_ARGS__; }

static void nothing(void) {}
static void interrupt(void) { kill(getpid(), SIGUSR1); }

/* This call stays counted, since it is the callback that leaves it. */
static void jump_inside(void) { longjmp(inside, 1); }
static void abandon(void) {
    if (!setjmp(inside))
        waits_after_marks(-1, 0, jump_inside);
}
static long nested_result;
static void nest(void) { nested_result = waits_after_marks(FILE_NUMBER, 100, nothing); }
static void nest_and_return(void) { waits_after_marks(-1, 1, nothing); }
static char byte;

WAITS(fixed_depth, waits_after_fixed_depth(FILE_NUMBER))
WAITS(marks, waits_after_marks(FILE_NUMBER, 300, nothing))
WAITS(after_signal, waits_after_marks(FILE_NUMBER, 1, interrupt))
WAITS(after_abandoned_call, (abandon(), waits_after_marks(FILE_NUMBER, 300, nothing)))
WAITS(around_abandoned_call, waits_after_marks(FILE_NUMBER, 300, abandon))
WAITS(around_inner_call, waits_after_marks(FILE_NUMBER, 300, nest_and_return))
WAITS(inner_call, waits_after_marks(-1, 0, nest) + nested_result)
WAITS(without_frame, waits_without_frame(FILE_NUMBER, 7, 1, 2, 3, 4, 5, 6, 7))
WAITS(below_alloca, waits_below_alloca(FILE_NUMBER, 9000))
WAITS(last_jump, waits_by_last_jump(FILE_NUMBER, &byte))
WAITS(after_longjmp_inside, catches_and_waits(FILE_NUMBER))
WAITS(context, (switches_context(&parked, &home), 1))
LEAVES(longjmp_to_caller, jumps_to_caller(back, 60))
LEAVES(short_longjmp_to_caller, jumps_to_caller(back, 0))
LEAVES(longjmp_after_abandoned_call, (abandon(), jumps_to_caller(back, 60)))
LEAVES(longjmp_by_copy, jumps_by_copy(back))
WAITS(carved_coroutine, carves_coroutine(FILE_NUMBER))
WAITS(carved_by_helper, carves_coroutine_with_helper(FILE_NUMBER))
WAITS(after_call_with_coroutine, (carves_coroutine(-1), waits_after_marks(FILE_NUMBER, 300, nothing)))
WAITS(fixed_after_call_with_coroutine, (carves_coroutine(-1), waits_after_fixed_depth(FILE_NUMBER)))
WAITS(after_error_passed_on, passes_error_on_and_waits(FILE_NUMBER))

static ssize_t fill_stream(void *cookie, char *buffer, size_t size) {
    (void)cookie, (void)size;
    buffer[1] = 6;
    return read(FILE_NUMBER, buffer, 1) + 1;
}
WAITS(stream, waits_for_stream(fopencookie(NULL, "r", (cookie_io_functions_t){.read = fill_stream})))

static void serve(void) { serves_for_ever(FILE_NUMBER); }
SCENARIO(never_returns) {
    start(serve);
    look();
}

static void yield(void) { result = yields(inside, back); }
SCENARIO(longjmp_that_comes_back) {
    static volatile int visits;
    if (!setjmp(back)) {
        start(yield);
    } else if (!visits++) {
        look();
        getcontext(&home);
        if (visits++ == 1)
            longjmp(inside, 1);
    }
    SHOW("%ld", result);
}

SCENARIO(exit) {
    report_loaded_libraries();
    atexit(look);
    start(ends_process);
}
