/* What lazy.c links against. */
#include <unistd.h>

#include "secret.h"

long dependency_binds(long a) { LEAK(32); return a + (getpgrp() >= 0); }
long dependency_goes_deep(long a) { LEAK(40000); return a + 1; }
