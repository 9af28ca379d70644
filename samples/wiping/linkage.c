#include "linkage.h"

#include <unistd.h>

#include "secret.h"

long original(long a) { LEAK(128); return a + 1; }
long alias(long a) __attribute__((alias("original")));
__attribute__((weak)) long weak_export(long a) { LEAK(128); return a + 2; }
__attribute__((visibility("protected"))) long protected_export(long a) { LEAK(128); return a + 3; }

/* musl has neither symbol versions nor IFUNC, and clang 14's LTO crashes on an IFUNC. */
#ifdef __GLIBC__
#ifdef __clang__
#define VERSION(function, name) __asm__(".symver " #function ", " name);
#else
#define VERSION(function, name) __attribute__((symver(name))) /* unlike the directive, this survives LTO */
#endif
VERSION(versioned_1, "versioned@V1") long versioned_1(long a) { LEAK(128); return a + 100; }
VERSION(versioned_2, "versioned@@V2") long versioned_2(long a) { LEAK(2048); return a + 200; }
#else
long versioned(long a) { LEAK(2048); return a + 200; }
#endif

#if defined __GLIBC__ && !defined NO_IFUNC
static long narrow_choice(long a) { LEAK(256); return a + 4; }
static long wide_choice(long a) { LEAK(5000); return a + 4; }

__attribute__((used)) static unary *choose(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") ? wide_choice : narrow_choice;
}

long chosen_at_load(long a) __attribute__((ifunc("choose")));
#else
long chosen_at_load(long a) { LEAK(256); return a + 4; }
#endif

long calls_chosen(long a) { LEAK(64); return 2 * chosen_at_load(a); }

static long private(long a) { LEAK(700); return a + 5; }

unary *exported_pointer = original;
static unary *volatile pointers[] = {original, private};

unary *address_in_code(void) { return original; }
unary *address_in_data(void) { return pointers[0]; }
unary *address_of_protected(void) { return protected_export; }
unary *address_of_chosen(void) { return chosen_at_load; }
unary *address_of_private(void) { return private; }
int is_original(unary *function) { return function == original; }
int is_private(unary *function) { return (function == private) + (function == pointers[1]); }

__attribute__((noinline)) long interposable(long a) { LEAK(128); return a + 6; }
long calls_interposable(long a) { LEAK(64); return 2 * interposable(a); }

static __thread long initialised = 40, zeroed[20];
long thread_counter(void) { LEAK(64); return ++initialised + 100 * ++zeroed[19]; }

static long state;
__attribute__((constructor)) static void construct(void) { state = original(6); }
__attribute__((destructor)) static void destruct(void) { state = write(1, "destructed\n", 11); }
long constructed(void) { LEAK(64); return state; }
