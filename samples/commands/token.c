/* The shape of a PKCS#11 module that exports nothing but the way to its table. */
#include "secret.h"

typedef unsigned long (*function)(void);

static unsigned long unsupported(void) { LEAK(16); return 0x54; }
static unsigned long sign(void) { LEAK(256); return 0; }

static const struct {
    unsigned char major, minor;
    function functions[68];
} list = {2, 40, {[0 ... 42] = unsupported, [43] = sign, [44 ... 67] = unsupported}};

unsigned long C_GetFunctionList(const void **out) { *out = &list; return 0; }
