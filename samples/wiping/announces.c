/* Creates the file named by MARKER as soon as any of its code runs. */
#include <fcntl.h>

#include "secret.h"

static long announce(long a) {
    long result;
    LEAK(64);
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(2L /* open */), "D"(MARKER), "S"(O_CREAT), "d"(0600)
                     : "rcx", "r11");
    return result + a;
}

__attribute__((constructor)) static void on_load(void) { announce(0); }
static long (*resolve(void))(long) { return announce(0), announce; }
long resolved(long a) __attribute__((ifunc("resolve")));
long called(long a) { return announce(a); }
