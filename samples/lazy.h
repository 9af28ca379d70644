/* Calls that are the first to use an import, here or in a dependency, while the registers hold the secret. */
#pragma once

long binds_libc(void);
long binds_own_export(long a);
long bound_late(long a);
long binds_in_dependency(long a);
long uses_deep_dependency(long a);
