#define _GNU_SOURCE
#include "events.h"

#include <linux/seccomp.h>
#include <setjmp.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "residue.h"

static void nothing(void) {}

/* Ten million hops would overflow the stack if each left a frame. */
static long hop(long left) { return left ? dispatch(hop, left - 1) : 7; }
SCENARIO(endless_tail_calls) { SHOW("%ld", dispatch(hop, 10000000)); }

static long weigh(void *unused, long a, long b, long c, long d, long e, long f, long g) { return a + 10 * f + 100 * g; }
SCENARIO(forwarded_arguments) { SHOW("%ld", MEASURE(dispatch_eight, R_UNDECLARED)(weigh, 1, 2, 3, 4, 5, 6, 7)); }

enum { OBJECTS = 5 };
static uintptr_t *stack_top;
static int seen[OBJECTS];

/* As a conservative collector does: spill the registers, then look through the stack. */
static void collect(void) {
    __builtin_unwind_init();
    uintptr_t *at;
    __asm__ volatile("mov %%rsp, %0" : "=r"(at));
    for (; at < stack_top; at++)
        if (*at - 0x0b1ec70000 < OBJECTS) seen[*at - 0x0b1ec70000] = 1;
}

__attribute__((noinline)) static void hold_in_registers(void) {
    register uintptr_t a __asm__("rbx") = 0x0b1ec70000, b __asm__("rbp") = a + 1, c __asm__("r12") = a + 2,
                         d __asm__("r13") = a + 3, e __asm__("r15") = a + 4;
    __asm__ volatile("" : "+r"(a), "+r"(b), "+r"(c), "+r"(d), "+r"(e));
    notify(3, collect);
    __asm__ volatile("" : : "r"(a), "r"(b), "r"(c), "r"(d), "r"(e));
}

SCENARIO(collector) {
    stack_top = __builtin_frame_address(0);
    hold_in_registers();
    report_figure("seen", seen[0] + seen[1] + seen[2] + seen[3] + seen[4]);
}

static int open_calls;
static void nest(void) {
    if (++open_calls < 20000) notify(1, nest);
    __asm__ volatile("");
}

SCENARIO(no_system_calls) {
    int status;
    if (!fork()) {
        if (!prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT)) nest();
        syscall(SYS_exit, open_calls != 20000);
    }
    wait(&status);
    report_figure("status", status);
}

static jmp_buf landing;
static void jump(void) { longjmp(landing, 1); }
static void abandon(void) { notify(100, jump); }
static void work(void) { SHOW("%ld", notify(100, nothing)); }

static void on_stack(char *bottom, size_t size, void (*function)(void)) {
    static ucontext_t back, fibre;
    getcontext(&fibre);
    fibre.uc_stack = (stack_t){.ss_sp = bottom, .ss_size = size};
    fibre.uc_link = &back;
    makecontext(&fibre, function, 0);
    if (!setjmp(landing)) swapcontext(&back, &fibre);
}

/* A call is abandoned, the top of its stack is unmapped, and what is left becomes a stack again. */
SCENARIO(shrunken_stack) {
    for (int pages = 1; pages < 4; pages++) {
        char *stack = mmap(NULL, 32 << 12, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        on_stack(stack, 32 << 12, abandon);
        mprotect(stack + ((32 - pages) << 12), pages << 12, PROT_NONE);
        on_stack(stack, (32 - pages) << 12, work);
    }
}

SCENARIO(measured) { SHOW("%ld", MEASURE(notify, R_WORD)(100, nothing)); }
