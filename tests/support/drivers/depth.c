#define _GNU_SOURCE
#include "depth.h"

#include <alloca.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "residue.h"

#define TEN(n) n##0L, n##1L, n##2L, n##3L, n##4L, n##5L, n##6L, n##7L, n##8L, n##9L

SCENARIO(recursion) {
    SHOW("%ld", MEASURE(recursive, R_WORD)(2000));
    SHOW("%ld", MEASURE(recursive, R_WORD)(0));
    SHOW("%ld", MEASURE(mutually_recursive, R_WORD)(2000));
    SHOW("%ld", MEASURE(recursive_through_pointer, R_WORD)(2000));
    SHOW("%a", MEASURE(recursive_doubles, R_DOUBLE)(2000, .1, .2, .3, .4, .5, .6, .7, .8));
}

SCENARIO(alloca) {
    SHOW("%ld", MEASURE(allocates, R_WORD)(300000));
    SHOW("%ld", MEASURE(allocates, R_WORD)(24));
    SHOW("%ld", MEASURE(allocates_in_loop, R_WORD)(5, 20000));
    SHOW("%ld", MEASURE(allocates_aligned, R_WORD)(50000, 2, 3, 4, 5, 6, 7, 8));
}

SCENARIO(variadic) {
    SHOW("%ld", MEASURE(variadic, R_WORD)(70, TEN(1), TEN(2), TEN(3), TEN(4), TEN(5), TEN(6), TEN(7)));
}

SCENARIO(tables) {
    const struct function_list *list;
    struct function_list filled;
    get_function_list(&list);
    fill_function_list(&filled);
    SHOW("%ld", MEASURE(list->sign, R_WORD)(7));
    SHOW("%ld", MEASURE(list->derive, R_WORD)(2000));
    SHOW("%ld", MEASURE(list->wrap, R_WORD)(1, 2, 3, 4, 5, 6, 7, 8));
    SHOW("%ld", MEASURE(filled.sign, R_WORD)(7));
    SHOW("%d %d", filled.derive == list->derive, filled.wrap == list->wrap);
}

SCENARIO(hole) { SHOW("%ld", MEASURE(leaves_a_hole, R_WORD)()); }

SCENARIO(rare_path) {
    for (int n = 0; n < 3; n++) SHOW("%ld", MEASURE(rarely_deep, R_WORD)(n == 1));
}

SCENARIO(through_libc) { SHOW("%ld", MEASURE(sorts, R_WORD)(100)); }

static long reentered;
static void reenter(void) { reentered += recursive(300) + shallow(1) + variadic(10, TEN(1)); }

SCENARIO(reentry) {
    SHOW("%ld", MEASURE(pauses, R_WORD)(reenter));
    SHOW("%ld", MEASURE(pauses_in_recursion, R_WORD)(50, 500, reenter));
    SHOW("%ld", MEASURE(pauses_in_recursion, R_WORD)(50, 0, reenter));
    SHOW("%ld", MEASURE(pauses_in_variadic, R_WORD)(50, reenter, 10, TEN(1)));
    SHOW("%ld", reentered);
}

static int nesting;

static void nest(void) {
    if (++nesting < 1500)
        reentered += nesting % 2 ? pauses_in_recursion(1, 1, nest) : pauses_in_variadic(1, nest, 10, TEN(1));
}

SCENARIO(deep_reentry) {
    SHOW("%ld", pauses(nest));
    SHOW("%ld", reentered);
    SHOW("%ld", MEASURE(recursive, R_WORD)(2000));
}

static jmp_buf landing;
static void jump(void) { longjmp(landing, 1); }

__attribute__((noinline)) static void abandon_call(int n) {
    __asm__ volatile("" : : "r"(alloca(n * 7919 % 3000 * 16)) : "memory");
    if (setjmp(landing)) return;
    if (n % 3 == 0) pauses(jump);
    if (n % 3 == 1) pauses_in_recursion(n % 5, 0, jump);
    pauses_in_variadic(0, jump, 10, TEN(1));
}

static void abandon_inner_calls(void) {
    for (int n = 0; n < 300; n++) abandon_call(n);
}

SCENARIO(longjmps) {
    abandon_inner_calls();
    long mapped = mapped_kib();
    for (int n = 0; n < 100000; n++) abandon_call(n);
    report_figure("growth_kib", mapped_kib() - mapped);
    SHOW("%ld", pauses_in_variadic(9, abandon_inner_calls, 10, TEN(1)));
    SHOW("%ld", pauses_in_recursion(9, 9, abandon_inner_calls));
    SHOW("%ld", MEASURE(recursive, R_WORD)(2000));
    SHOW("%ld", MEASURE(variadic, R_WORD)(10, TEN(1)));
}

static pid_t child;
static int status;
/* The parent waits at once, so that the two report in a fixed order. */
static void split(void) {
    if ((child = fork())) waitpid(child, &status, 0);
}

SCENARIO(fork) {
    /* Unmeasured, this binds fork: the dynamic linker's frames are not the library's. */
    split();
    if (!child) _exit(0);

    long result = MEASURE(pauses_in_recursion, R_WORD)(20, 1000, split);
    SHOW("%ld", result);
    SHOW("%ld", MEASURE(recursive, R_WORD)(500));
    if (!child) _exit(0);
    SHOW("%d", status);
}

enum { THREADS = 8, THREAD_STACK = 1 << 19 };
static pthread_barrier_t all_inside;
static void meet(void) { pthread_barrier_wait(&all_inside); }

static void *work(void *index) {
    long sum = 0;
    for (long n = 0; n < 50; n++)
        sum += pauses_in_recursion((long)index * 20, 1000 - n * (long)index, meet) + allocates(n * 1000 + 8);
    return (void *)sum;
}

SCENARIO(threads) {
    pthread_t threads[THREADS];
    char *stacks = aligned_alloc(4096, THREADS * THREAD_STACK);
    pthread_barrier_init(&all_inside, NULL, THREADS);
    for (long n = 0; n < THREADS; n++) {
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstack(&attributes, stacks + n * THREAD_STACK, THREAD_STACK);
        pthread_create(&threads[n], &attributes, work, (void *)n);
    }
    for (int n = 0; n < THREADS; n++) {
        void *sum;
        pthread_join(threads[n], &sum);
        SHOW("%ld", (long)sum);
    }
    report_memory("secret", stacks, THREADS * THREAD_STACK);
    SHOW("%ld", MEASURE(recursive, R_WORD)(10));
}

static void *one_call(void *unused) { return (void *)(recursive(5) + variadic(10, TEN(1))); }

static long run_threads(int count) {
    long sum = 0;
    while (count--) {
        pthread_t thread;
        void *result;
        pthread_create(&thread, NULL, one_call, NULL);
        pthread_join(thread, &result);
        sum += (long)result;
    }
    return sum;
}

SCENARIO(short_lived_threads) {
    run_threads(10);
    long mapped = mapped_kib();
    SHOW("%ld", run_threads(2000));
    report_figure("growth_kib", mapped_kib() - mapped);
    SHOW("%ld", MEASURE(recursive, R_WORD)(10));
}
