#include "unwinding.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>

#include "residue.h"

#define EIGHT 1L, 2L, 3L, 4L, 5L, 6L, 7L, 8L
#define CAUGHT(call) \
    try { \
        call; \
    } catch (const Failure &failure) { \
        report_abandoned_call(); \
        printf("%s threw %ld after %ld destructors\n", #call, failure.code, destructors_run()); \
    }

static void raise_failure() { throw Failure{77}; }

SCENARIO(exceptions) {
    CAUGHT(MEASURE(throws, R_VOID)(5));
    CAUGHT(MEASURE(throws_with_stack_arguments, R_VOID)(EIGHT));
    CAUGHT(MEASURE(throws_from_depth, R_VOID)(100));
    CAUGHT(MEASURE(throws_variadic, R_VOID)(8, EIGHT));
}

SCENARIO(exceptions_from_callbacks) {
    CAUGHT(MEASURE(passes_through, R_VOID)(raise_failure));
    CAUGHT(MEASURE(passes_through_recursion, R_VOID)(100, raise_failure));
    CAUGHT(MEASURE(passes_through_variadic, R_VOID)(raise_failure, 8, EIGHT));
}

SCENARIO(caught_inside) {
    SHOW("%ld", MEASURE(catches_inside, R_WORD)(5));
    SHOW("%ld", MEASURE(throws, R_WORD)(0));
}

static void nested_thrower() { throws_variadic(8, EIGHT); }
static void nested_middle() { passes_through_recursion(3, nested_thrower); }

static void nested_catcher() {
    try {
        passes_through(nested_middle);
    } catch (const Failure &failure) {
        SHOW("%ld", failure.code);
    }
}

SCENARIO(many_exceptions) {
    /* These live in callee-saved registers, which the unwinder must restore. */
    long a = 1, b = 2, c = 3, d = 4;
    for (long n = 0; n < 2000; n++) {
        try {
            n % 2 ? throws(n) : passes_through_variadic(nested_middle, 8, EIGHT);
        } catch (const Failure &failure) {
            a += failure.code, b ^= a, c += b, d ^= c;
        }
    }
    SHOW("%ld %ld %ld %ld %ld", a, b, c, d, destructors_run());
    SHOW("%ld", passes_through_variadic(nested_catcher, 8, EIGHT));
    SHOW("%ld", MEASURE(catches_inside, R_WORD)(5));
}

static void (*const three_ways[])(void (*)()) = {
    [](void (*callback)()) { passes_through(callback); },
    [](void (*callback)()) { passes_through_recursion(3, callback); },
    [](void (*callback)()) { passes_through_variadic(callback, 8, EIGHT); },
};

struct Announcer {
    ~Announcer() { puts("the thread's own destructor ran"); }
};

/* Blocking instead would take a signal, and qemu 7 runs handlers on a misaligned stack that the unwinder faults on. */
static void wait_for_cancellation() {
    for (;; sched_yield()) pthread_testcancel();
}

static void *cancelled(void *way) {
    Announcer announcer;
    three_ways[(long)way](wait_for_cancellation);
    return nullptr;
}

static void *exiting(void *way) {
    Announcer announcer;
    three_ways[(long)way]([] { pthread_exit((void *)7); });
    return nullptr;
}

SCENARIO(cancellation) {
    for (long way = 0; way < 3; way++) {
        pthread_t thread;
        void *result;
        pthread_create(&thread, nullptr, cancelled, (void *)way);
        pthread_cancel(thread);
        pthread_join(thread, &result);
        SHOW("%d %ld", result == PTHREAD_CANCELED, destructors_run());
        pthread_create(&thread, nullptr, exiting, (void *)way);
        pthread_join(thread, &result);
        SHOW("%ld %ld", (long)result, destructors_run());
    }
}

/* Prints the frames of this program. A trampoline may add one of the library's, but must hide none of these. */
extern "C" __attribute__((noinline)) void take_backtrace() {
    void *frames[64];
    Dl_info frame, here;
    dladdr((void *)take_backtrace, &here);
    for (int n = 0, count = backtrace(frames, 64); n < count; n++)
        if (dladdr(frames[n], &frame) && frame.dli_fbase == here.dli_fbase)
            printf("frame %lx\n", (char *)frames[n] - (char *)here.dli_fbase);
}

SCENARIO(backtraces) {
    for (auto way : three_ways) way(take_backtrace);
}

static jmp_buf landing;

SCENARIO(longjmps) {
    for (volatile int way = 0; way < 3; way = way + 1)
        if (!setjmp(landing)) three_ways[way]([] { longjmp(landing, 1); });
    /* What the jumps abandoned must not confuse the unwinder later. */
    for (auto way : three_ways) way(take_backtrace);
    SHOW("%ld", passes_through_variadic(nested_catcher, 8, EIGHT));
}

SCENARIO(classes) {
    Cipher *cipher = MEASURE(make_cipher, R_WORD)(0x55);
    Span name = cipher->name();
    SHOW("%s %ld", name.start, name.size);
    SHOW("%ld %ld %a", cipher->encrypt(1), cipher->handle(Handle(2)).value, cipher->rate());
    enum { ENCRYPT_SLOT = 2 }; // after the two destructors
    auto encrypt = (*(long (***)(Cipher *, long))cipher)[ENCRYPT_SLOT];
    SHOW("%ld", MEASURE(encrypt, R_UNDECLARED)(cipher, 1));
    delete cipher;
}
