#include "unwinding.h"

#include <cstdarg>

#include "secret.h"

namespace {

long destructed;

struct Guard {
    ~Guard() { destructed++; }
};

__attribute__((noinline)) long fail(long code) {
    LEAK(6000); // deeper than the unwinder, which would otherwise paint over it
    if (code) throw Failure{code};
    return 0;
}

__attribute__((noinline)) long descend(long levels, void (*callback)()) {
    Guard guard;
    LEAK(200);
    if (levels) return descend(levels - 1, callback) + 1;
    if (!callback) return fail(9);
    callback();
    return 0;
}

long sum(int count, va_list arguments) {
    long total = 0;
    while (count--) total += va_arg(arguments, long);
    return total;
}

struct Xor final : Cipher {
    explicit Xor(long key) : key(key) {}
    long encrypt(long block) const override { LEAK(900); return block ^ key; }
    Span name() const override { LEAK(64); return {"xor", 3}; }
    long key;
};

} // namespace

long throws(long a) { Guard guard; return fail(a); }
long throws_with_stack_arguments(long a, long b, long c, long d, long e, long f, long g, long h) {
    return fail(g * h) + a;
}
long throws_from_depth(long levels) { return descend(levels, nullptr); }

long throws_variadic(int count, ...) {
    va_list arguments;
    va_start(arguments, count);
    long total = sum(count, arguments);
    va_end(arguments);
    return fail(total);
}

long catches_inside(long a) {
    try {
        return throws(a);
    } catch (const Failure &failure) {
        LEAK(64);
        return failure.code + 1;
    }
}

long passes_through(void (*callback)()) {
    Guard guard;
    LEAK(500);
    callback();
    return 1;
}

long passes_through_recursion(long levels, void (*callback)()) { return descend(levels, callback) + 1; }

long passes_through_variadic(void (*callback)(), int count, ...) {
    Guard guard;
    va_list arguments;
    va_start(arguments, count);
    LEAK(500);
    callback();
    long total = sum(count, arguments);
    va_end(arguments);
    return total;
}

long destructors_run() { return destructed; }

Cipher::~Cipher() = default;
Handle Cipher::handle(Handle base) const { LEAK(64); return Handle(encrypt(base.value)); }
double Cipher::rate() const { LEAK(64); return encrypt(0) / 3.0; }
Cipher *make_cipher(long key) { LEAK(64); return new Xor(key); }
