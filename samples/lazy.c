#include "lazy.h"

#include <unistd.h>

#include "secret.h"

long dependency_binds(long a), dependency_goes_deep(long a);

long binds_libc(void) { LEAK(32); return getppid() > 0; }
long bound_late(long a) { LEAK(32); return a + 1; }
long binds_own_export(long a) { LEAK(32); return 2 * bound_late(a); }
long binds_in_dependency(long a) { LEAK(32); return 2 * dependency_binds(a); }
long uses_deep_dependency(long a) { LEAK(32); return 2 * dependency_goes_deep(a); }
