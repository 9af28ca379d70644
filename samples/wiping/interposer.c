/* For LD_PRELOAD: replaces one export of linkage.c, and passes the call on to it. */
#define _GNU_SOURCE
#include <dlfcn.h>

long interposable(long a) { return 1000 + ((long (*)(long))dlsym(RTLD_NEXT, "interposable"))(a); }
