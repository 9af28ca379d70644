#define _GNU_SOURCE
#include "signals.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unistd.h>

#include "residue.h"
#include "snapshot.h"

#define SEVEN 1L, 2L, 3L, 4L, 5L, 6L, 7L
enum { ALTERNATE_STACK = 64 * 1024, LIVE_DATA = 0x77 };
static volatile long handled, wrong_in_handler;

static void handle(int signal, void *handler, int flags) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_RESTART | flags};
    sigaddset(&action.sa_mask, SIGUSR1);
    sigaction(signal, &action, NULL);
}

/* Spills registers again, as a real handler does, within the allowance for handlers. */
static void spilling(int signal, siginfo_t *info, ucontext_t *context) {
    volatile long spilled[100];
    for (int n = 0; n < 100; n++) spilled[n] = context->uc_mcontext.gregs[REG_R8];
    handled += spilled[0] == spilled[99];
}

static void reentering(int signal) {
    wrong_in_handler += brief(SEVEN) != 22 || brief_recursion(3) != 6 || brief_variadic(7, SEVEN) != 1636;
    handled++;
}

static void interrupt_three_calls(void) {
    long process = getpid();
    SHOW("%ld", MEASURE(interrupted, R_WORD)(process, SIGUSR1));
    SHOW("%ld", MEASURE(interrupted_at_depth, R_WORD)(process, SIGUSR1, 1000));
    SHOW("%ld", MEASURE(interrupted_under_alloca, R_WORD)(process, SIGUSR1, 100000));
    SHOW("%ld %ld", handled, wrong_in_handler);
}

SCENARIO(one_signal) {
    handle(SIGUSR1, spilling, 0);
    interrupt_three_calls();
}

/* The handler's own signals are delivered together as it returns, so that the kernel stacks their frames. */
static void raising(int signal) {
    for (int n = 0; n < 3; n++) kill(getpid(), SIGRTMIN + n);
}

SCENARIO(stacked_signals) {
    struct sigaction action = {.sa_handler = raising};
    sigfillset(&action.sa_mask);
    sigaction(SIGUSR1, &action, NULL);
    for (int n = 0; n < 3; n++) handle(SIGRTMIN + n, spilling, 0);
    interrupt_three_calls();
}

SCENARIO(handler_calls_the_library) {
    handle(SIGUSR1, reentering, 0);
    interrupt_three_calls();
}

static unsigned char *use_alternate_stack(void) {
    unsigned char *block = memset(malloc(3 * ALTERNATE_STACK), LIVE_DATA, 3 * ALTERNATE_STACK);
    sigaltstack(&(stack_t){.ss_sp = block + ALTERNATE_STACK, .ss_size = ALTERNATE_STACK}, NULL);
    return block;
}

SCENARIO(alternate_stack) {
    unsigned char *block = use_alternate_stack();
    handle(SIGUSR1, reentering, SA_ONSTACK);
    interrupt_three_calls();
    long damaged = 0;
    for (int n = 0; n < ALTERNATE_STACK; n++)
        damaged += (block[n] != LIVE_DATA) + (block[2 * ALTERNATE_STACK + n] != LIVE_DATA);
    report_figure("damaged", damaged);
}

/* Single-stepping runs on the alternate stack, so the call's own stack sees exactly one signal, at a chosen step. */
static volatile long steps_left;

static void stepped(int signal, siginfo_t *info, ucontext_t *context) {
    if (--steps_left) return;
    context->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
    kill(getpid(), SIGUSR1);
}

static long call_brief(void) { return MEASURE(brief, R_WORD)(SEVEN); }
static long call_recursion(void) { return MEASURE(brief_recursion, R_WORD)(2); }
static long call_variadic(void) { return MEASURE(brief_variadic, R_WORD)(7, SEVEN); }

SCENARIO(once_each) {
    SHOW("%ld", call_brief());
    SHOW("%ld", call_recursion());
    SHOW("%ld", call_variadic());
}

static void interrupt_everywhere(void *handler) {
    long (*const calls[])(void) = {call_brief, call_recursion, call_variadic};
    use_alternate_stack();
    handle(SIGTRAP, stepped, SA_ONSTACK);
    handle(SIGUSR1, handler, 0);
    for (int n = 0; n < 3; n++) {
        long expected = calls[n](), wrong = 0, step = 0;
        single_step = 1;
        do {
            steps_left = ++step;
            wrong += calls[n]() != expected;
        } while (steps_left <= 0);
        single_step = 0;
        SHOW("%ld %ld %ld", expected, wrong, wrong_in_handler);
    }
    report_figure("signals", handled);
}

SCENARIO(every_instruction) { interrupt_everywhere(spilling); }
SCENARIO(reentry_at_every_instruction) { interrupt_everywhere(reentering); }

SCENARIO(storm) {
    long wrong = 0;
    handle(SIGALRM, reentering, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    while (handled < 1000)
        wrong += brief(SEVEN) != 22 || brief_recursion(20) != 210 || brief_variadic(7, SEVEN) != 1636;
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    SHOW("%ld %ld", wrong, wrong_in_handler);
    call_recursion();
}
