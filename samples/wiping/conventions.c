#include "conventions.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "secret.h"

#define PASS(p) p##0, p##1, p##2, p##3, p##4, p##5, p##6, p##7, p##8, p##9
#define MIX(p) \
    (p##0 + 3 * p##1 + 5 * p##2 + 7 * p##3 + 11 * p##4 + 13 * p##5 + 17 * p##6 + 19 * p##7 + 23 * p##8 + 29 * p##9)

/* Stack arguments */

long seven_arguments(long a, long b, long c, long d, long e, long f, long g) {
    LEAK(64);
    return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g;
}

long ten_arguments(TEN(a)) { LEAK(256); return MIX(a); }
long forty_arguments(TEN(a), TEN(b), TEN(c), TEN(d)) {
    LEAK(256);
    return MIX(a) + 31 * MIX(b) + 37 * MIX(c) + 41 * MIX(d);
}
long last_argument_only(TEN(a), TEN(b)) { LEAK(64); return b9; }

double eleven_doubles(double a, double b, double c, double d, double e, double f, double g, double h, double i,
                      double j, double k) {
    LEAK(64);
    return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h + 9 * i + 10 * j + 11 * k;
}

double mixed_arguments(char a, float b, long double c, short d, double e, int f, long g, long h, long i, char j,
                       long double k) {
    LEAK(64);
    return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h + 9 * i + 10 * j + 11 * k;
}

INTERNAL long sum_words(const volatile long *words, int count) {
    long sum = 0;
    LEAK(64);
    for (int n = 0; n < count; n++) sum = 3 * sum % 1000003 + words[n];
    return sum;
}

INTERNAL long shallow(TEN(a)) { LEAK(64); return MIX(a) + 1; }
INTERNAL long deep(TEN(a)) { LEAK(3000); return MIX(a) + 2; }
INTERNAL long deepest(TEN(a)) { LEAK(9000); return MIX(a) + 3; }

/* gcc reaches these arguments through r10. */
long realigned_frame(TEN(a)) {
    volatile long aligned[4] __attribute__((aligned(256))) = {a6, a7, a8, a9};
    LEAK(512);
    return sum_words(aligned, 4) + shallow(a9, a8, a7, a6, a5, a4, a3, a2, a1, a0);
}

long through_tail_call(TEN(a)) { return deep(PASS(a)); }
long through_export(TEN(a)) { return ten_arguments(PASS(a)); }

static ten_longs *const table[] = {shallow, deep, deepest};
long through_table(TEN(a)) { return table[a0 % 3](PASS(a)); }

long through_switch(TEN(a)) {
    LEAK(32);
    switch (a0) {
    case 0: return a6 * a1;
    case 1: return shallow(PASS(a));
    case 2: return a7 ^ a2;
    case 3: return deepest(PASS(a)) + 1;
    case 4: return a9 - a3;
    case 5: return deep(PASS(a));
    case 6: return a8 / a4;
    default: return -1;
    }
}

__attribute__((cold)) INTERNAL long rarely(long a) { LEAK(2000); return a + 1; }

long through_cold_path(TEN(a)) {
    LEAK(32);
    if (a0 == 0) return rarely(a9) * rarely(a8);
    return a1;
}

static ten_longs *volatile current_hook = shallow;
void set_hook(ten_longs *hook) { LEAK(32); current_hook = hook; }
long through_hook(TEN(a)) { LEAK(32); return current_hook(PASS(a)); }

/* Structs by value */

long small_struct(struct two_words pair, struct three_floats floats) {
    LEAK(64);
    return pair.a + 3 * pair.b + (long)(floats.a + 5 * floats.b + 7 * floats.c);
}

long struct_after_registers(long a, long b, long c, long d, long e, struct two_words pair, long f) {
    LEAK(64);
    return a + b + c + d + e + 3 * pair.a + 5 * pair.b + 7 * f;
}

long indexed_struct(struct block block, int index) { LEAK(64); return block.words[index]; }
long escaping_struct(struct block block) { return sum_words(block.words, 40); }

long aligned_struct(TEN(a), long odd, struct aligned_block block) {
    unsigned long address = (unsigned long)&block;
    __asm__("" : "+r"(address));
    return sum_words(block.words, 8) + odd + a9 + 1000000 * (address % 64);
}

/* Results */

void returns_nothing(long *out) { *out = 7; LEAK(64); }
_Bool returns_bool(long a) { LEAK(64); return a > 3; }
signed char returns_char(long a) { LEAK(64); return -a; }
unsigned short returns_short(long a) { LEAK(64); return -a; }
int returns_int(long a) { LEAK(64); return -a; }
const char *returns_pointer(void) { LEAK(64); return "pointer"; }
__int128 returns_int128(long a) { LEAK(64); return (__int128)a * 0x7123456789abcdef; }
struct two_words returns_two_words(long a) { LEAK(64); return (struct two_words){a + 1, -a}; }
struct three_ints returns_three_ints(int a) { LEAK(64); return (struct three_ints){a, -a, 3 * a}; }
float returns_float(float a) { LEAK(64); return a / 3; }
double returns_double(double a) { LEAK(64); return a / 3; }
struct two_doubles returns_two_doubles(double a) { LEAK(64); return (struct two_doubles){a / 3, a / 7}; }
struct three_floats returns_three_floats(float a) { LEAK(64); return (struct three_floats){a / 3, a / 7, a / 9}; }
struct word_and_double returns_word_and_double(long a) { LEAK(64); return (struct word_and_double){-a, a / 3.0}; }
vector4 returns_vector4(vector4 a) { LEAK(64); return a * a; }
long double returns_long_double(long double a) { LEAK(64); return a / 3; }

_Complex long double returns_complex_long_double(long double a) {
    _Complex long double result;
    LEAK(64);
    __real__ result = a / 3;
    __imag__ result = a / 7;
    return result;
}

struct block returns_block(long a) {
    struct block block;
    for (int n = 0; n < 40; n++) block.words[n] = a * n;
    LEAK(64);
    return block;
}

double returns_from_libc(const char *text) { LEAK(64); return strtod(text, NULL); }

struct two_words quotient_from_libc(long a, long b) {
    LEAK(64);
    ldiv_t result = ldiv(a, b);
    return (struct two_words){result.quot, result.rem};
}

void uses_x87(long double *value) {
    volatile unsigned long word[1];
    secret_to_memory(word, 1);
    *value /= 3;
    __asm__ volatile("movq %0, %%mm2\n movq %0, %%mm5\n emms" : : "m"(word[0]) : "mm2", "mm5");
}

/* Wide vectors. The driver calls these only where the processor has them. */

__attribute__((target("avx"))) void uses_ymm(void) {
    volatile unsigned long word[1];
    secret_to_memory(word, 1);
    __asm__ volatile(".irp n, 0, 1, 7, 15\n vbroadcastsd %0, %%ymm\\n\n .endr" : : "m"(word[0]));
}

__attribute__((target("avx512f"))) void uses_zmm(void) {
    volatile unsigned long word[1];
    secret_to_memory(word, 1);
    __asm__ volatile(".irp n, 0, 15, 16, 31\n vpbroadcastq %0, %%zmm\\n\n .endr\n kmovw %0, %%k3" : : "m"(word[0]));
}

/* Results that no instruction writes */

#define LEAK_TO_STACK_ONLY() \
    volatile unsigned long leaked[4]; \
    secret_to_memory(leaked, 4)

double same_double(double a) { LEAK_TO_STACK_ONLY(); return a; }
struct two_doubles same_two_doubles(struct two_doubles a) { LEAK_TO_STACK_ONLY(); return a; }
struct two_words same_third_argument(long a, long b, long c) { LEAK_TO_STACK_ONLY(); return (struct two_words){a, c}; }
int constant(void) { return 32; }

/* State outside the registers */

int sets_errno(int value) { LEAK(64); errno = value; return -1; }
int reads_errno(void) { LEAK(64); return errno; }

void set_rounding(unsigned mode) {
    unsigned mxcsr = 0x1f80 | mode << 13;
    unsigned short control = 0x37f | mode << 10;
    __asm__ volatile("ldmxcsr %0\n fldcw %1" : : "m"(mxcsr), "m"(control));
    LEAK(64);
}

/* libc moves the secret through vector registers that this library never names. */
void copies_with_libc(unsigned long size) {
    unsigned long from[64], to[64];
    secret_to_memory(from, 64);
    memmove(to, from, size);
    __asm__ volatile("" : : "r"(to) : "memory");
}

/* Callbacks */

long calls_back(long (*callback)(long), long a) {
    volatile long kept[8] = {a, 2, 3, 4, 5, 6, 7, a};
    LEAK(128);
    long result = callback(a);
    return result + sum_words(kept, 8);
}

struct two_doubles forwards_result(struct two_doubles (*callback)(double), double a) { LEAK(64); return callback(a); }

/* Variadics */

long variadic_longs(int count, ...) {
    va_list arguments;
    long sum = 0;
    va_start(arguments, count);
    for (int n = 1; n <= count; n++) sum += n * va_arg(arguments, long);
    va_end(arguments);
    LEAK(256);
    return sum;
}

double variadic_doubles(int count, ...) {
    va_list arguments;
    double sum = 0;
    va_start(arguments, count);
    for (int n = 1; n <= count; n++) sum += n * va_arg(arguments, double);
    va_end(arguments);
    LEAK(256);
    return sum;
}

int variadic_format(char *out, unsigned long size, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    LEAK(256);
    int length = vsnprintf(out, size, format, arguments);
    va_end(arguments);
    return length;
}

/* Here rsi, rdi and xmm6-15 belong to the caller. */
__attribute__((ms_abi)) long windows_arguments(long a, long b, long c, long d, long e, long f) {
    LEAK(64);
    return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f;
}
