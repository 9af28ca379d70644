/* Calls that are the first to use an import, here or in a dependency, while the registers hold the secret. */
#pragma once

long binds_libc(void);
long binds_own_export(long a);
long bound_late(long a);
long binds_in_dependency(long a);
long uses_deep_dependency(long a);
long variadic_bound_late(long count, ...);
long calls_variadic(long a);
long variadic_calls_variadic(long count, ...);
long jumps_to_variadic(long a);
