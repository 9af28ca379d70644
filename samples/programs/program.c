/* A program with chacha20.c linked in. It uses the secret in the way that its argument names, checks every result,
   prints "done", and waits for its input to end. */
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noinline))
#define CHECK(condition) ((condition) ? (void)0 : _exit(__LINE__))

int chacha20_xor(uint8_t *out, const uint8_t *in, uint64_t length, const uint8_t nonce[12], const uint8_t key[32]);

static volatile uint64_t masked = ~0x5EC2E7D1C0DEF00DULL;
static volatile long one = 1;
static uint64_t key[4];
static uint8_t message[128];
static const uint8_t nonce[12];

APART static void load_key(void) {
    for (int n = 0; n < 4; n++) ((volatile uint64_t *)key)[n] = ~masked;
}

APART static void forget_key(void) {
    for (int n = 0; n < 4; n++) ((volatile uint64_t *)key)[n] = 0;
}

/* Far enough down that the calls which follow do not overwrite it by chance. */
#define LEAVE_KEY()               \
    volatile uint64_t copy[160];  \
    for (int n = 0; n < 4; n++) copy[n] = ((volatile uint64_t *)key)[n]

/* No crypto of its own, but it holds the key and hands it on. */
APART int seal(void) {
    LEAVE_KEY();
    return chacha20_xor(message, message, sizeof message, nonce, (const uint8_t *)copy) + 1;
}

int (*volatile sealer)(void) = seal;
int (*const sealers[])(void) = {seal, 0};

/* The rest has nothing to do with the cipher, so only --entry finds it. */
APART static void own_leaf(void) { LEAVE_KEY(); }

APART long own_many(long a, long b, long c, long d, long e, long f, long g, long h) {
    LEAVE_KEY();
    return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h;
}

APART long own_variadic(int count, ...) {
    LEAVE_KEY();
    va_list rest;
    long sum = 0;
    va_start(rest, count);
    while (count--) sum += va_arg(rest, long);
    va_end(rest);
    return sum;
}

APART double own_real(double value) {
    LEAVE_KEY();
    return value * 1.5;
}

APART long double own_extended(long value) {
    LEAVE_KEY();
    return value / 4.0L;
}

struct pair { long low, high; };

APART struct pair own_pair(long value) {
    LEAVE_KEY();
    return (struct pair){value + 1, value + 2};
}

APART long own_computed_frame(long size) {
    volatile uint64_t copy[size];
    for (int n = 0; n < 4; n++) copy[n] = ((volatile uint64_t *)key)[n];
    return size;
}

APART long own_recursive(long depth) {
    LEAVE_KEY();
    return depth ? own_recursive(depth - 1) + one : 0;
}

APART static long deep(long value) {
    volatile uint64_t copy[2000];
    for (int n = 0; n < 4; n++) copy[n] = ((volatile uint64_t *)key)[n];
    return value + 7;
}

APART long own_switch(long choice, long value) {
    switch (choice) {
    case 0: value *= 3; /* falls through */
    case 1: return value + one;
    case 2: return value * value;
    case 3: return deep(value) + 1;
    case 4: return value ^ 0x55;
    case 5: return value - 9;
    case 6: return value << 3;
    }
    return -1;
}

APART long own_copies(long size) {
    LEAVE_KEY();
    char *block = malloc(size);
    CHECK(block);
    memset(block, 1, size);
    size = strnlen(block, size - 1);
    free(block);
    return size;
}

/* No pointer leads to own_deep, and a callback ends by jumping to it. */
APART long own_deep(long value) { return deep(value) + one; }

APART static long callback(long value) { return own_deep(value + one); }

long (*volatile chosen)(long) = callback;

APART long own_calls_back(void) { return chosen(one) + one; }

/* Under -fipa-ra, gcc keeps these in scratch registers across a call that it knows to leave them alone. */
APART static void with_values_in_registers(void) {
    long a = one * 3, b = one * 5, c = one * 7, d = one * 11, e = one * 13, f = one * 17, g = one * 19, h = one * 23;
    long i = one * 29, j = one * 31, k = one * 37;
    double x = one * 0.5, y = one * 0.25, z = one * 0.125, w = one * 4.0;
#ifdef __AVX__
    typedef double Wide __attribute__((vector_size(32)));
    Wide wide = {one, one * 2, one * 3, one * 4};
    __asm__ volatile("" : "+x"(wide));
#endif
    __asm__ volatile("" : "+r"(a), "+r"(b), "+r"(c), "+r"(d), "+r"(e), "+r"(f), "+r"(g), "+r"(h), "+r"(i), "+r"(j), "+r"(k));
    __asm__ volatile("" : "+x"(x), "+x"(y), "+x"(z), "+x"(w));
    own_leaf();
#ifdef __AVX__
    __asm__ volatile("" : "+x"(wide));
    CHECK(wide[0] + wide[3] == 5);
#endif
    __asm__ volatile("" : "+r"(a), "+r"(b), "+r"(c), "+r"(d), "+r"(e), "+r"(f), "+r"(g), "+r"(h), "+r"(i), "+r"(j), "+r"(k));
    __asm__ volatile("" : "+x"(x), "+x"(y), "+x"(z), "+x"(w));
    CHECK(a + b + c + d + e + f + g + h + i + j + k == 195 && x + y + z + w == 4.875);
}

static void *in_thread(void *unused) {
    CHECK(seal() == 1);
    return unused;
}

static void run(const char *way) {
    pthread_t thread;
    if (!strcmp(way, "direct")) CHECK(seal() == 1);
    else if (!strcmp(way, "pointer")) CHECK(sealer == seal && sealers[one - 1] == seal && sealer() == 1);
    else if (!strcmp(way, "thread")) CHECK(!pthread_create(&thread, 0, in_thread, 0) && !pthread_join(thread, 0));
    else if (!strcmp(way, "registers")) with_values_in_registers();
    else if (!strcmp(way, "many")) CHECK(own_many(one, one, one, one, one, one, one * 2, one * 3) == 59);
    else if (!strcmp(way, "variadic")) CHECK(own_variadic(8, 1L, 2L, 3L, 4L, 5L, 6L, 7L, 8L) == 36);
    else if (!strcmp(way, "real")) CHECK(own_real(one * 3.0) == 4.5);
    else if (!strcmp(way, "extended")) CHECK(own_extended(one) == 0.25L);
    else if (!strcmp(way, "callback")) CHECK(own_calls_back() == 11);
    else if (!strcmp(way, "pair")) CHECK(own_pair(one).high == 3);
    else if (!strcmp(way, "computed")) CHECK(own_computed_frame(one * 3000) == 3000);
    else if (!strcmp(way, "recursive")) CHECK(own_recursive(one * 20) == 20);
    else if (!strcmp(way, "switch")) CHECK(own_switch(one, 2) + own_switch(one * 3, 2) + own_switch(one - 1, 2) == 20);
    else if (!strcmp(way, "copies")) CHECK(own_copies(one * 100) == 99);
    else _exit(1);
}

int main(int count, char **arguments) {
    char rest;
    CHECK(count == 2);
    load_key();
    run(arguments[1]);
    forget_key();
    CHECK(write(1, "done\n", 5) == 5);
    return read(0, &rest, 1);
}
