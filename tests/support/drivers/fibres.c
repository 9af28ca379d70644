/* Runs depth.c on stacks cut from one heap block, with live data between them and no guard pages. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "depth.h"
#include "residue.h"

#define TEN 1L, 2L, 3L, 4L, 5L, 6L, 7L, 8L, 9L, 10L
enum { STACK = 32 * 1024, NEIGHBOUR = 4096, SLOT = NEIGHBOUR + STACK, FIBRES = 300, LIVE_DATA = 0x77, PAGE = 4096 };

static struct fibre {
    ucontext_t context, resumer;
    long (*body)(void);
    long result;
    int finished;
} fibres[FIBRES], *current;
static unsigned char *heap;

static void enter(void) {
    struct fibre *self = current;
    self->result = self->body();
    self->finished = 1;
    setcontext(&self->resumer);
}

static void start_on(int n, long (*body)(void), void *stack, size_t size) {
    fibres[n] = (struct fibre){.body = body};
    getcontext(&fibres[n].context);
    fibres[n].context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = size};
    makecontext(&fibres[n].context, enter, 0);
}

static void start(int n, long (*body)(void)) { start_on(n, body, heap + n * SLOT + NEIGHBOUR, STACK); }

static void resume(int n) {
    struct fibre *outer = current;
    current = &fibres[n];
    swapcontext(&fibres[n].resumer, &fibres[n].context);
    current = outer;
}

static void yield(void) { swapcontext(&current->context, &current->resumer); }

static void finish(int n) {
    while (!fibres[n].finished) resume(n);
    SHOW("%d %ld", n, fibres[n].result);
}

static void make_heap(void) { heap = memset(malloc(FIBRES * SLOT), LIVE_DATA, FIBRES * SLOT); }

static long damage(const unsigned char *bytes, size_t size) {
    long count = 0;
    while (size--) count += bytes[size] != LIVE_DATA;
    return count;
}

static void inspect_heap(void) {
    long damaged = 0;
    for (int n = 0; n < FIBRES; n++) damaged += damage(heap + n * SLOT, NEIGHBOUR);
    report_figure("damaged", damaged);
    report_memory("secret", heap, FIBRES * SLOT);
}

static long bounded_body(void) { return pauses(yield); }
static long recursive_body(void) { return pauses_in_recursion(10, 80, yield); }
static long variadic_body(void) { return pauses_in_variadic(80, yield, 10, TEN); }
static long (*const bodies[])(void) = {recursive_body, variadic_body, bounded_body};

static long usual_paths(void) { return rarely_deep(0) + recursive(80) + allocates(10000) + shallow(1); }

SCENARIO(small_stack) {
    make_heap();
    /* A deep call on the main stack must not widen the wipe on a fibre. */
    SHOW("%ld", rarely_deep(1) + recursive(2000));
    start(FIBRES - 1, usual_paths);
    finish(FIBRES - 1);
    inspect_heap();
}

static void interleave(int count) {
    make_heap();
    for (int n = 0; n < count; n++) start(n, bodies[n % 3]);
    for (int n = 0; n < count; n++) resume(n * 7 % count);
    SHOW("%ld", recursive(500));
    for (int n = 0; n < count; n++) finish(n * 11 % count);
    inspect_heap();
}

SCENARIO(interleaved) { interleave(6); }
SCENARIO(hundreds_suspended) { interleave(FIBRES); }

static void resume_neighbours(void) { resume(0), resume(2); }
static long outer_body(void) { return pauses_in_recursion(5, 40, resume_neighbours); }

/* The outer call returns while the calls that began inside it are still open. */
SCENARIO(switched_inside_a_call) {
    make_heap();
    start(0, recursive_body), start(1, outer_body), start(2, variadic_body);
    finish(1), finish(0), finish(2);
    start(0, variadic_body), start(2, recursive_body);
    SHOW("%ld", pauses_in_variadic(40, resume_neighbours, 10, TEN));
    SHOW("%ld", pauses_in_recursion(5, 40, resume_neighbours));
    finish(0), finish(2);
    inspect_heap();
}

static void *begin_three(void *unused) { return resume(0), resume(1), resume(2), NULL; }
static void *finish_three(void *unused) { return finish(0), finish(1), finish(2), NULL; }

static void on_a_thread(void *(*work)(void *)) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, NULL);
    pthread_join(thread, NULL);
}

static void start_three(void) {
    make_heap();
    for (int n = 0; n < 3; n++) start(n, bodies[n]);
}

SCENARIO(resumed_on_another_thread) {
    start_three();
    begin_three(NULL);
    on_a_thread(finish_three);
    inspect_heap();
}

SCENARIO(first_thread_has_ended) {
    start_three();
    on_a_thread(begin_three);
    finish_three(NULL);
    inspect_heap();
}

/* The second thread has an open call of its own, on the stack just above the ones that it takes over. */
static void *take_over(void *unused) { return resume(3), finish_three(NULL), finish(3), NULL; }

SCENARIO(resumed_under_an_open_call) {
    start_three();
    start(3, recursive_body);
    begin_three(NULL);
    on_a_thread(take_over);
    inspect_heap();
}

static long deep_body(void) { return pauses_in_recursion(1000, 0, yield); }

/* A call is abandoned deep in a large stack. A small stack then ends at the same address, over live data. */
SCENARIO(stack_reused_after_abandonment) {
    make_heap();
    start_on(0, deep_body, heap, 10 * SLOT);
    resume(0);
    memset(heap, LIVE_DATA, 10 * SLOT);
    for (int n = 0; n < 3; n++) start(9, bodies[n]), finish(9);
    inspect_heap();
}

static long first_frame(void) { return variadic(0) + recursive(3) + shallow(1); }

/* Nothing may be read above the first frame of a stack, nor touched under its last page. */
SCENARIO(between_guard_pages) {
    make_heap();
    unsigned char *stack =
        (unsigned char *)mmap(NULL, STACK + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
    mprotect(stack, STACK, PROT_READ | PROT_WRITE);
    start_on(0, first_frame, stack, STACK), finish(0);
    start_on(0, usual_paths, stack, STACK), finish(0);
    memcpy(heap + NEIGHBOUR, stack, STACK);
    inspect_heap();
}
