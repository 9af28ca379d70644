#include "misled.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "residue.h"
#include "secret.h"

static jmp_buf landing;
static void jump() { _longjmp(landing, 1); }

static void abandon_a_call() {
    if (!_setjmp(landing)) calls_back_then_digs(jump, 0);
}

SCENARIO(abandoned_inner_call) { SHOW("%ld", MEASURE(calls_back_then_digs, R_WORD)(abandon_a_call, 1)); }
SCENARIO(longjmp_inside) { SHOW("%ld", MEASURE(jumps_out_of_recursion, R_WORD)(100)); }

/* The abandoned call stays open, so each mark of the next one makes a frame, and the longjmp passes those by. */
SCENARIO(longjmp_inside_after_abandoned_call) {
    MEASURE(calls_back_then_digs, R_WORD)(abandon_a_call, 1);
    SHOW("%ld", MEASURE(jumps_out_of_recursion, R_WORD)(100));
}

SCENARIO(longjmp_inside_without_frame) { SHOW("%ld", MEASURE(jumps_out_for_each, R_WORD)(7, 1L, 2L, 3L, 4L, 5L, 6L, 99L)); }
SCENARIO(three_marks) { SHOW("%ld", MEASURE(digs_through_three_marks, R_WORD)(1)); }

/* Two stacks this far apart compete for the same hints. */
enum { STACK = 1 << 18, ALIAS = 1 << 30, ROWS = 4096 };
static ucontext_t home, fibres[2];

static void switch_back() { swapcontext(&fibres[1], &fibres[0]); }
static void take_the_hints() { calls_back_below_rows(switch_back, 1); }

static void switch_then_throw() {
    static int calls;
    if (calls++) throw 1;
    swapcontext(&fibres[0], &fibres[1]);
}

static void be_thrown_out() {
    try {
        calls_back_below_rows(switch_then_throw, ROWS);
    } catch (int) {
    }
}

SCENARIO(exception_after_lost_hints) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *memory = (char *)mmap(nullptr, ALIAS + STACK, PROT_READ | PROT_WRITE, flags, -1, 0);
    for (int n = 0; n < 2; n++) {
        getcontext(&fibres[n]);
        fibres[n].uc_stack = {memory + n * ALIAS, 0, STACK};
        fibres[n].uc_link = &home;
        makecontext(&fibres[n], n ? take_the_hints : be_thrown_out, 0);
    }
    swapcontext(&home, &fibres[0]);
    long found = 0;
    for (unsigned long *word = (unsigned long *)memory; (char *)word < memory + STACK; word++) found += *word == SECRET;
    report_figure("secret", found);
}
