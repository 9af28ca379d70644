/* A vendor's library that no profile knows. It has SHA-256's constants, and leaves its key deep in the stack. */
#include "secret.h"

#ifndef VERSION
#define VERSION 1
#endif

const unsigned vendor_constants[] = {0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5};

int vendor_encrypt(void) {
    LEAK(16384);
    /* With no prototype these may hold a result, so they are kept, and the caller's lazy binding would save them. */
    __asm__ volatile("xor %%edx, %%edx\n pxor %%xmm0, %%xmm0\n pxor %%xmm1, %%xmm1" ::: "rdx", "xmm0", "xmm1");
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
