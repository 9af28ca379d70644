#include "conventions.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>

#include "residue.h"

#define FROM(n) n, n + 101, n + 202, n + 303, n + 404, n + 505, n + 606, n + 707, n + 808, n + 909

SCENARIO(stack_arguments) {
    SHOW("%ld", MEASURE(seven_arguments, R_WORD)(1, 2, 3, 4, 5, 6, 7));
    SHOW("%ld", MEASURE(ten_arguments, R_WORD)(FROM(1)));
    SHOW("%ld", MEASURE(forty_arguments, R_WORD)(FROM(1), FROM(2), FROM(3), FROM(4)));
    SHOW("%ld", MEASURE(last_argument_only, R_WORD)(FROM(1), FROM(2)));
    SHOW("%a", MEASURE(eleven_doubles, R_DOUBLE)(.1, .2, .3, .4, .5, .6, .7, .8, .9, 1.1, 1.2));
    SHOW("%a", MEASURE(mixed_arguments, R_DOUBLE)(-1, .2f, .3L, -4, .5, 6, 7, 8, 9, -10, 1.1L));
    SHOW("%ld", MEASURE(realigned_frame, R_WORD)(FROM(1)));
}

static long hook(TEN(a)) { return a0 + 3 * a6 + 5 * a7 + 7 * a8 + 11 * a9; }

SCENARIO(tail_calls) {
    SHOW("%ld", MEASURE(through_tail_call, R_WORD)(FROM(1)));
    SHOW("%ld", MEASURE(through_export, R_WORD)(FROM(1)));
    for (long n = 0; n < 3; n++) SHOW("%ld", MEASURE(through_table, R_WORD)(FROM(n)));
    for (long n = 0; n < 8; n++) SHOW("%ld", MEASURE(through_switch, R_WORD)(FROM(n)));
    for (long n = 0; n < 2; n++) SHOW("%ld", MEASURE(through_cold_path, R_WORD)(FROM(n)));
    SHOW("%ld", MEASURE(through_hook, R_WORD)(FROM(1)));
    MEASURE(set_hook, R_VOID)(hook);
    SHOW("%ld", MEASURE(through_hook, R_WORD)(FROM(1)));
    MEASURE(set_hook, R_VOID)(through_tail_call);
    SHOW("%ld", MEASURE(through_hook, R_WORD)(FROM(1)));
}

SCENARIO(structs) {
    struct two_words pair = {11, 13};
    struct three_floats floats = {1.5f, 2.5f, 3.5f};
    struct aligned_block aligned = {{1, 2, 3, 4, 5, 6, 7, 8}};
    struct block block;
    for (int n = 0; n < 40; n++) block.words[n] = 1000 + n * n;
    SHOW("%ld", MEASURE(small_struct, R_WORD)(pair, floats));
    SHOW("%ld", MEASURE(struct_after_registers, R_WORD)(1, 2, 3, 4, 5, pair, 6));
    SHOW("%ld", MEASURE(indexed_struct, R_WORD)(block, 39));
    SHOW("%ld", MEASURE(escaping_struct, R_WORD)(block));
    SHOW("%ld", MEASURE(aligned_struct, R_WORD)(FROM(1), 5, aligned));
}

SCENARIO(integer_results) {
    long out = 0;
    MEASURE(returns_nothing, R_VOID)(&out);
    SHOW("%ld", out);
    SHOW("%d", MEASURE(returns_bool, R_INT)(4));
    SHOW("%d", MEASURE(returns_char, R_INT)(5));
    SHOW("%d", MEASURE(returns_short, R_INT)(5));
    SHOW("%d", MEASURE(returns_int, R_INT)(5));
    SHOW("%s", MEASURE(returns_pointer, R_WORD)());
    __int128 wide = MEASURE(returns_int128, R_PAIR)(1000);
    SHOW("%lx %lx", (long)(wide >> 64), (long)wide);
    struct two_words pair = MEASURE(returns_two_words, R_PAIR)(9);
    SHOW("%ld %ld", pair.a, pair.b);
    pair = MEASURE(quotient_from_libc, R_PAIR)(47, 7);
    SHOW("%ld %ld", pair.a, pair.b);
    struct three_ints ints = MEASURE(returns_three_ints, RESULTS(8, 4, 0, 0, 0))(9);
    SHOW("%d %d %d", ints.a, ints.b, ints.c);
    struct block block = MEASURE(returns_block, R_WORD)(3);
    SHOW("%ld %ld", block.words[1], block.words[39]);
    SHOW("%d", constant());
}

SCENARIO(floating_results) {
    SHOW("%a", MEASURE(returns_float, R_FLOAT)(1));
    SHOW("%a", MEASURE(returns_double, R_DOUBLE)(1));
    SHOW("%a", MEASURE(returns_from_libc, R_DOUBLE)("2.718281828459045235360287471352"));
    struct two_doubles doubles = MEASURE(returns_two_doubles, RESULTS(0, 0, 8, 8, 0))(1);
    SHOW("%a %a", doubles.a, doubles.b);
    struct three_floats floats = MEASURE(returns_three_floats, RESULTS(0, 0, 8, 4, 0))(1);
    SHOW("%a %a %a", floats.a, floats.b, floats.c);
    struct word_and_double mixed = MEASURE(returns_word_and_double, RESULTS(8, 0, 8, 0, 0))(1);
    SHOW("%ld %a", mixed.a, mixed.b);
    vector4 vector = MEASURE(returns_vector4, RESULTS(0, 0, 16, 0, 0))((vector4){1, 2, 3, 4});
    SHOW("%a %a", vector[0], vector[3]);
}

SCENARIO(x87) {
    /* More calls than the x87 stack has registers, in case each left one behind. */
    for (int n = 1; n < 10; n++) {
        long double value = MEASURE(returns_long_double, RESULTS(0, 0, 0, 0, 1))(n);
        SHOW("%La", value);
        _Complex long double both = MEASURE(returns_complex_long_double, RESULTS(0, 0, 0, 0, 2))(n);
        SHOW("%La %La", __real__ both, __imag__ both);
        MEASURE(uses_x87, R_VOID)(&value);
        SHOW("%La", value);
    }
}

SCENARIO(wide_vectors) {
    if (__builtin_cpu_supports("avx")) MEASURE(uses_ymm, R_VOID)();
    if (__builtin_cpu_supports("avx512f")) MEASURE(uses_zmm, R_VOID)();
    MEASURE(copies_with_libc, R_VOID)(200);
}

SCENARIO(untouched_arguments) {
    SHOW("%a", MEASURE(same_double, R_DOUBLE)(.1));
    struct two_doubles doubles = MEASURE(same_two_doubles, RESULTS(0, 0, 8, 8, 0))((struct two_doubles){.1, .2});
    SHOW("%a %a", doubles.a, doubles.b);
    struct two_words pair = MEASURE(same_third_argument, R_PAIR)(1, 2, 3);
    SHOW("%ld %ld", pair.a, pair.b);
}

SCENARIO(errno_and_modes) {
    errno = EDOM;
    int seen = MEASURE(reads_errno, R_INT)(), afterwards = errno;
    SHOW("%d %d", seen, afterwards);
    MEASURE(sets_errno, R_INT)(ERANGE);
    SHOW("%d", errno);
    for (int mode = 3; mode >= 0; mode--) {
        MEASURE(set_rounding, R_VOID)(mode);
        SHOW("%a", MEASURE(returns_double, R_DOUBLE)(1));
        SHOW("%La", MEASURE(returns_long_double, RESULTS(0, 0, 0, 0, 1))(1));
    }
}

static long doubled(long a) { return 2 * a; }
static long reenter(long a) { return a ? calls_back(reenter, a - 1) + ten_arguments(FROM(a)) : 1; }
static struct two_doubles halves(double a) { return (struct two_doubles){a / 2, a / 4}; }

SCENARIO(callbacks) {
    SHOW("%ld", MEASURE(calls_back, R_WORD)(doubled, 21));
    struct two_doubles doubles = MEASURE(forwards_result, RESULTS(0, 0, 8, 8, 0))(halves, 1);
    SHOW("%a %a", doubles.a, doubles.b);
    /* The callbacks' own frames go far past any allowance, so only the behaviour counts. */
    SHOW("%ld", calls_back(reenter, 300));
}

SCENARIO(variadics) {
    char text[200];
    SHOW("%ld", MEASURE(variadic_longs, R_WORD)(0));
    SHOW("%ld",
         MEASURE(variadic_longs, R_WORD)(70, FROM(1L), FROM(2L), FROM(3L), FROM(4L), FROM(5L), FROM(6L), FROM(7L)));
    SHOW("%a", MEASURE(variadic_doubles, R_DOUBLE)(20, FROM(.1), FROM(.2)));
    SHOW("%d",
         MEASURE(variadic_format, R_INT)(text, sizeof text, "%s %d %.2f %d %d %d %d %s", "a", 1, .5, 2, 3, 4, 5, "z"));
    SHOW("%s", text);
}

SCENARIO(windows_abi) {
    SHOW("%ld", MEASURE(windows_arguments, R_WORD)(1, 2, 3, 4, 5, 6));
    long rsi = 11, rdi = 12, xmm6, xmm15;
    __asm__ volatile("mov %%rsp, %%r12\n sub $256, %%rsp\n and $-16, %%rsp\n"
                     "movq %%rsi, %%xmm6\n movq %%rdi, %%xmm15\n"
                     "call *%%rbx\n"
                     "mov %%r12, %%rsp\n movq %%xmm6, %%rax\n movq %%xmm15, %%rdx"
                     : "+S"(rsi), "+D"(rdi), "=a"(xmm6), "=d"(xmm15)
                     : "b"(windows_arguments)
                     : "rcx", "r8", "r9", "r10", "r11", "r12", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6",
                       "xmm15", "memory");
    SHOW("%ld %ld %ld %ld", rsi, rdi, xmm6, xmm15);
}

static void *hammer(void *seed) {
    long sum = 0;
    for (long n = (long)seed; n < (long)seed + 500; n++)
        sum +=
            through_table(FROM(n)) + variadic_longs(10, FROM(n)) + calls_back(reenter, n % 3) + sets_errno(n) + errno;
    return (void *)sum;
}

SCENARIO(threads) {
    pthread_t threads[4];
    for (long n = 0; n < 4; n++) pthread_create(&threads[n], NULL, hammer, (void *)(1000 * n));
    for (int n = 0; n < 4; n++) {
        void *sum;
        pthread_join(threads[n], &sum);
        SHOW("%ld", (long)sum);
    }
    SHOW("%ld", MEASURE(ten_arguments, R_WORD)(FROM(1)));
}
