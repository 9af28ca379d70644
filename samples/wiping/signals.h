/* Calls during which a signal arrives. */
#pragma once

/* These send `signal` to `process` while the registers hold the secret. */
long interrupted(long process, long signal);
long interrupted_at_depth(long process, long signal, long levels);
long interrupted_under_alloca(long process, long signal, unsigned long bytes);

/* These are short enough to interrupt at every instruction. */
long brief(long a, long b, long c, long d, long e, long f, long g);
long brief_recursion(long levels);
long brief_variadic(int count, ...);
