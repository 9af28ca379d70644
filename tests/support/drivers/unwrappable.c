#define _GNU_SOURCE
#include <dlfcn.h>
#include <setjmp.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "residue.h"

#define TWICE __attribute__((returns_twice))
long ordinary(long a), on_other_stack(void *top, long a);
void *return_address(void);
TWICE int jumps_to_setjmp(jmp_buf buffer), jumps_to_vfork(void), save_point(void *buffer[8]);
void resume_point(void *buffer[8], int value), switch_stacks(void **save, void *load);

SCENARIO(beside_them) { SHOW("%ld", MEASURE(ordinary, R_WORD)(1)); }

SCENARIO(return_address) {
    Dl_info caller, here;
    dladdr((void *)report_figure, &here);
    SHOW("%d", dladdr(return_address(), &caller) && caller.dli_fbase == here.dli_fbase);
}

SCENARIO(returning_twice) {
    static jmp_buf buffer;
    static void *point[8];
    int value = jumps_to_setjmp(buffer);
    SHOW("%d %ld", value, ordinary(value));
    if (value < 3) _longjmp(buffer, value + 1);

    value = save_point(point);
    SHOW("%d %ld", value, ordinary(value));
    if (value < 3) resume_point(point, value + 1);

    int child = jumps_to_vfork(), status;
    if (child == 0) _exit(ordinary(6));
    waitpid(child, &status, 0);
    SHOW("%d", WEXITSTATUS(status));
}

static void *main_rsp, *coroutine_rsp;

static void coroutine(void) {
    for (long n = 0;; n++) {
        SHOW("%ld", ordinary(n));
        switch_stacks(&coroutine_rsp, main_rsp);
    }
}

SCENARIO(switching_stacks) {
    enum { WORDS = 8192, SAVED_REGISTERS = 6 };
    static void *stack[WORDS] __attribute__((aligned(16)));
    stack[WORDS - 4] = stack;
    SHOW("%ld", on_other_stack(stack + WORDS, 21));
    SHOW("%d", stack[WORDS - 4] == stack);
    stack[WORDS - 2] = (void *)coroutine;
    coroutine_rsp = &stack[WORDS - 2 - SAVED_REGISTERS];
    for (int n = 0; n < 3; n++) switch_stacks(&main_rsp, coroutine_rsp);
}
