/* A library that calls back. */
#ifdef __cplusplus
extern "C" {
#endif
long dispatch(long (*handler)(long), long argument);
long dispatch_eight(long (*handler)(void *, long, long, long, long, long, long, long), long a, long b, long c, long d,
                    long e, long f, long g);
long notify(long levels, void (*listener)(void));
#ifdef __cplusplus
}
#endif
