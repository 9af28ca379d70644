/* Functions of (out, key, message) whose branches and addresses do or do not depend on the key. */
#include <string.h>

#include "secret.h"

typedef unsigned char byte;
static const volatile byte table[256] = {1, 2, 3};
static volatile int taken;

int constant(byte *out, const byte *key, const byte *message) {
    LEAK(64);
    for (int n = 0; n < 32; n++) {
        byte mask = -(key[n] & 1);
        out[n] = (mask & table[message[n]]) | (~mask & key[n]);
    }
    return key[0];
}

void secret_branch(byte *out, const byte *key, const byte *message) {
    LEAK(64);
    for (int n = 0; n < 32; n++) {
        if (key[n] & 1)
            taken++;
        out[n] = table[message[n]];
    }
}

int secret_index(byte *out, const byte *key, const byte *message) {
    LEAK(64);
    for (int n = 0; n < 32; n++)
        out[n] = table[key[n]];
    return key[0];
}

/* The lookup comes after the two traces have parted. */
void branch_then_index(byte *out, const byte *key, const byte *message) {
    for (int n = key[0]; n; n--)
        taken++;
    out[0] = table[key[1]];
}

int secret_comparison(byte *out, const byte *key, const byte *message) {
    static const byte zeros[32];
    volatile unsigned long size = sizeof zeros;
    return memcmp(key, zeros, size) == 0;
}

void secret_depth(byte *out, const byte *key, const byte *message) {
    volatile byte *block = __builtin_alloca(64 * key[0] + 16);
    for (int n = 0; n < 16; n++)
        block[n] = key[n];
}
