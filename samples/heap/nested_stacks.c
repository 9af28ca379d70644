/* `nested_stacks random SEED` waits, jumps and takes signals on fibres and signal stacks that lie inside a thread's stack.
 * Every frame holds a pattern, which must be whole when the frame runs again. */
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unistd.h>

#include "scenario.h"

enum { STACK = 96 << 10, DEEPEST = 6 };
static __thread unsigned seed;
static __thread int depth, fibres, is_in_handler;
static __thread long steps;
static unsigned below(unsigned limit) { return rand_r(&seed) % limit; }
static void step(void);

#define WITH_PATTERN(size, action)                                                                                     \
    do {                                                                                                               \
        volatile unsigned char pattern[size], mark = 1 + below(255);                                                   \
        for (size_t n = 0; n < sizeof pattern; n++) pattern[n] = mark;                                                 \
        action;                                                                                                        \
        for (size_t n = 0; n < sizeof pattern; n++) CHECK(pattern[n] == mark);                                         \
    } while (0)

static void some_steps(void) { for (int n = 1 + below(3); n--;) step(); }
INTERNAL void tiny_frame(void) { WITH_PATTERN(8, some_steps()); }
INTERNAL void small_frame(void) { WITH_PATTERN(40, some_steps()); }
INTERNAL void large_frame(void) { WITH_PATTERN(3000, some_steps()); }
INTERNAL void sized_frame(size_t size) { WITH_PATTERN(size, some_steps()); }

/* As boost.context does it: the callee-saved registers go on the stack, and there are no unwind rules. */
void switch_stacks(void **from, void *to), call_on(void *top, void (*)(void)), call_on_with_rules(void *top, void (*)(void));
__asm__(".text\n"
        "switch_stacks: .irp r, rbp, rbx, r12, r13, r14, r15\n push %\\r\n .endr\n mov %rsp, (%rdi); mov %rsi, %rsp\n"
        ".irp r, r15, r14, r13, r12, rbx, rbp\n pop %\\r\n .endr\n ret\n"
        "call_on: push %rbp; mov %rsp, %rbp; mov %rdi, %rsp; call *%rsi; leave; ret\n"
        "call_on_with_rules: .cfi_startproc; push %rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16; mov %rsp, %rbp\n"
        ".cfi_def_cfa_register rbp; mov %rdi, %rsp; call *%rsi; leave; .cfi_def_cfa rsp, 8; ret; .cfi_endproc");

struct fibre {
    void *rsp, *home_rsp;
    ucontext_t context, home;
    jmp_buf place, home_place;
    int kind;
};
static __thread struct fibre *starting;
enum { BY_CONTEXT, BY_HAND, BY_LONGJMP, BY_CALL, BY_CALL_WITH_RULES, KINDS };

INTERNAL void yield(struct fibre *fibre) {
    if (fibre->kind == BY_CONTEXT) swapcontext(&fibre->context, &fibre->home);
    else if (fibre->kind == BY_HAND) switch_stacks(&fibre->rsp, fibre->home_rsp);
    else if (!_setjmp(fibre->place)) _longjmp(fibre->home_place, 1);
}

static void fibre_main(void) {
    for (struct fibre *fibre = starting;;) WITH_PATTERN(100, (some_steps(), yield(fibre)));
}

INTERNAL void resume(struct fibre *fibre, int is_first) {
    starting = fibre;
    if (fibre->kind == BY_CONTEXT) swapcontext(&fibre->home, &fibre->context);
    else if (fibre->kind == BY_HAND) switch_stacks(&fibre->home_rsp, fibre->rsp);
    else if (_setjmp(fibre->home_place)) return;
    else if (is_first) switch_stacks(&fibre->home_rsp, fibre->rsp);
    else _longjmp(fibre->place, 1);
}

INTERNAL void run_fibre(char *stack, size_t size) {
    struct fibre fibre = {.kind = below(KINDS)};
    void **top = (void **)(stack + size) - 2 * below(8);
    for (size_t at = 0; at < size / 8 * 7; at += 8192) ((volatile char *)stack)[at] = 1; /* no wipe stops short */
    if (fibre.kind >= BY_CALL) {
        WITH_PATTERN(200, (fibre.kind == BY_CALL ? call_on : call_on_with_rules)(top, some_steps));
        return;
    }
    if (fibre.kind == BY_CONTEXT) {
        getcontext(&fibre.context), fibre.context.uc_stack = (stack_t){stack, 0, size};
        makecontext(&fibre.context, fibre_main, 0);
    } else { /* where it would return to is zero, a function, or whatever earlier calls left */
        int ending = below(4);
        if (ending < 2) top[-1] = ending ? abort : 0;
        top[-2] = fibre_main, fibre.rsp = top - 8;
    }
    for (int n = 0; n < 3; n++) WITH_PATTERN(200, (resume(&fibre, !n), some_steps()));
}

INTERNAL void with_fibre(void) {
    char stack[4 * STACK] __attribute__((aligned(16)));
    fibres++, run_fibre(stack, sizeof stack), fibres--;
}

INTERNAL void with_inner_fibre(void) {
    char stack[STACK] __attribute__((aligned(16)));
    fibres++, run_fibre(stack, sizeof stack), fibres--;
}

static void on_signal(int number) {
    if (number == SIGALRM) syscall(SYS_read, -1, 0, 0); /* no real wait, or the next would be due */
    else WITH_PATTERN(300, (is_in_handler++, some_steps(), is_in_handler--));
}

INTERNAL void with_signal_stack(void) {
    char stack[STACK];
    stack_t old;
    CHECK(!sigaltstack(&(stack_t){stack, 0, sizeof stack}, &old));
    WITH_PATTERN(100, some_steps());
    CHECK(!sigaltstack(&old, 0));
}

INTERNAL void throw(sigjmp_buf place, int levels) { WITH_PATTERN(64, levels ? throw(place, levels - 1) : siglongjmp(place, 1)); }
INTERNAL void catch(void) {
    sigjmp_buf place;
    WITH_PATTERN(100, if (!sigsetjmp(place, 0)) throw(place, below(4)));
}

static void step(void) {
    int choice = depth < DEEPEST && steps++ < 20000 ? below(11) : 0;
    depth++;
    if (choice <= 1) CHECK(read(-1, 0, 0) < 0);
    if (choice == 2) tiny_frame();
    if (choice == 3) small_frame();
    if (choice == 4) large_frame();
    if (choice == 5) sized_frame(1 + below(200));
    if (choice == 6 && !is_in_handler && fibres < 2) fibres ? with_inner_fibre() : with_fibre();
    if (choice == 7 && !is_in_handler && !fibres) with_signal_stack();
    if (choice == 8) catch();
    if (choice >= 9 && !is_in_handler) raise(choice == 9 ? SIGUSR1 : SIGUSR2);
    depth--;
}

/* Coroutines whose stacks are parts of the thread's, further down than its rsp. */
static __thread jmp_buf creator, coroutine;
INTERNAL void pass(jmp_buf mine, jmp_buf yours) { if (!_setjmp(mine)) _longjmp(yours, 1); }
INTERNAL void carved_main(void) { for (;;) WITH_PATTERN(100, (pass(coroutine, creator), usleep(0))); }
INTERNAL void carve(void) {
    char room[32 << 10];
    __asm__ volatile("" ::"r"(room) : "memory");
    carved_main();
}
static void carved(void) {
    if (!_setjmp(creator)) carve();
    for (int n = 0; n < 3; n++) usleep(0), catch(), pass(creator, coroutine);
}

/* The same on a fibre, and then with a second fibre at the bottom of the first one's stack. */
static char shared_stack[STACK];
static ucontext_t outer, inner, home;
static void carve_and_finish(void) { carved(), finish(); }
static void inner_main(void) { for (;;) WITH_PATTERN(100, swapcontext(&inner, &outer)); }
static void split_and_finish(void) {
    getcontext(&inner), inner.uc_stack = (stack_t){shared_stack, 0, STACK / 2}, makecontext(&inner, inner_main, 0);
    for (int n = 0; n < 3; n++) swapcontext(&outer, &inner), usleep(0);
    finish();
}
static void shared_fibre(void) {
    getcontext(&outer), outer.uc_stack = (stack_t){shared_stack, 0, STACK};
    makecontext(&outer, first ? split_and_finish : carve_and_finish, 0), swapcontext(&home, &outer);
}

static void *play(void *start) {
    for (seed = (long)start; steps < 20000;) step();
    return 0;
}

int main(int count, char **words) {
    pthread_t threads[2];
    read_arguments(count, words);
    WHEN(carved) WHEN(shared_fibre)
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, 0);
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, 0);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_signal}, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, 0);
    for (long n = 0; n < 2; n++) CHECK(!pthread_create(threads + n, 0, play, (void *)(first * 3 + n)));
    play((void *)(first * 3 + 2)), pthread_join(threads[0], 0), pthread_join(threads[1], 0);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, 0), finish();
}
