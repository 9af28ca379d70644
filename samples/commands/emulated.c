/* What an emulator must model, or refuse to run. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/syscall.h>

#include "secret.h"

static __thread long per_thread = 5;
static long constructed;
static pthread_once_t once = PTHREAD_ONCE_INIT;

__attribute__((constructor)) static void construct(void) { constructed = 1; }
static void initialise(void) { constructed++; }

long uses_the_runtime(char *out, unsigned long size) {
    LEAK(64);
    pthread_once(&once, initialise);
    pthread_once(&once, initialise);
    char *block = realloc(realloc(malloc(8), size + 16), size);
    if (constructed != 2 || per_thread++ != 5 || getrandom(block, size, 0) != size)
        abort();
    memcpy(out, block, size);
    free(block);
    errno = EAGAIN;
    return 1L << 40;
}

long deep(long a) { LEAK(6000); return a; }

INTERNAL long deeper(long a) { LEAK(12000); return a; }
long deep_in_recursion(long a) { return a > 0 ? deep_in_recursion(a - 7) * deep_in_recursion(a / 9) : deeper(a); }

long deep_below_a_mark(long a) { return deep_in_recursion(a + 50) + deep(a); }

long deep_for_one_key(const long *key, long mode) { return mode == 0x5151 ? deeper(*key) + 1 : *key; }

long eighth(long a, long b, long c, long d, long e, long f, long g, const long *h) { LEAK(64); return *h + g; }
double halved(double a) { LEAK(64); return a / 2; }
long double extended(long a) { LEAK(64); return a / 3.0L; }

/* Both differ under a trampoline, rightly. */
void *own_address(void) { LEAK(64); return own_address; }
void copies_padding(char *out) {
    volatile long never_written[8];
    for (int n = 0; n < 8; n++)
        ((long *)out)[n] = never_written[n];
    ((void **)out)[8] = __builtin_frame_address(0);
}

/* Unicorn runs each of these without complaint, as another instruction. */
void three_operands(void) { LEAK(64); __asm__ volatile("vpxor %xmm1, %xmm2, %xmm3"); }
void mask_register(void) { LEAK(64); __asm__ volatile(".byte 0xc5, 0xec, 0x47, 0xcb"); /* kxorw */ }

void spins(void) { for (volatile long n = 1; n; n++) LEAK(8); }
long unknown_import(const char *text) { LEAK(64); return strtoul(text, 0, 10) + 1; }

/* The tests name a file of their own here, and see that it is still there. */
#ifdef VICTIM
long removes_a_file(void) {
    long result;
    __asm__ volatile("syscall" : "=a"(result) : "a"(SYS_unlink), "D"(VICTIM) : "rcx", "r11", "memory");
    return result;
}
#endif
