/* A vendor's library that no profile knows. It has SHA-256's constants, and leaves its key deep in the stack. */
#include "secret.h"

#ifndef VERSION
#define VERSION 1
#endif

const unsigned vendor_constants[] = {0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5};

int vendor_encrypt(void) {
    LEAK(16384);
#ifdef HELPER
    int helper(void);
    return helper() + VERSION;
#endif
    return VERSION;
}

#ifdef OPEN_IMPORT
int absent(void);
int vendor_unused(void) { return absent(); }
#endif
