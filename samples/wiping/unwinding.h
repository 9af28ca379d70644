/* Calls that end, or are looked at, through the unwinder. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

long throws(long a);
long throws_with_stack_arguments(long a, long b, long c, long d, long e, long f, long g, long h);
long throws_from_depth(long levels);
long throws_variadic(int count, ...);
long catches_inside(long a);
long passes_through(void (*callback)(void));
long passes_through_recursion(long levels, void (*callback)(void));
long passes_through_variadic(void (*callback)(void), int count, ...);
long destructors_run(void);

#ifdef __cplusplus
}

struct Failure {
    long code;
};

/* Its copy constructor makes it travel in memory, small as it is. */
struct Handle {
    explicit Handle(long value) : value(value) {}
    Handle(const Handle &other) : value(other.value) {}
    long value;
};

struct Span {
    const char *start;
    long size;
};

struct Cipher {
    virtual ~Cipher();
    virtual long encrypt(long block) const = 0;
    virtual Span name() const = 0;
    Handle handle(Handle base) const;
    double rate() const;
};

Cipher *make_cipher(long key);
#endif
