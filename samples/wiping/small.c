/* A library that is quick to harden, and still has an import, a table, a switch and recursion. */
#include <string.h>

#include "secret.h"

static long twice(long a) { LEAK(64); return 2 * a; }
static long negated(long a) { return -a; }
long (*const operations[])(long) = {twice, negated};

long length(const char *text) { LEAK(64); return strlen(text) + 1; }
long seventh(long a, long b, long c, long d, long e, long f, long g) { return operations[a & 1](g) + 1; }

long fold(long a, long b) {
    switch (a) {
    case 0: return b;
    case 1: return b * b;
    case 2: return b >> 3;
    case 3: return b / 7;
    case 4: return ~b;
    default: return fold(a - 5, b) * fold(a / 2, b);
    }
}
