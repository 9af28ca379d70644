"""Code outside the file does not find what an earlier callee left in registers, and still gets its arguments."""

import pytest
from support.building import tool
from support.key_on_stack import assert_wiped, counter, library, outcome
from zeroize_rewrite import rewrite

SOURCE = r"""
#define OUT __attribute__((noinline)) static
#define CLOBBERS "rcx", "rsi", "r8", "r9", "r11", "xmm2", "xmm3", "xmm7", "xmm12", "memory"
OUT long vectors(const unsigned char *key) {
    __asm__ volatile("movdqu (%0), %%xmm2; movdqu 16(%0), %%xmm3; movdqu (%0), %%xmm7; movdqu (%0), %%xmm12"
                     : : "D"(key) : CLOBBERS);
    return key[7];
}
OUT long words(const unsigned char *key) {
    __asm__ volatile("mov (%0), %%rcx; mov 8(%0), %%rsi; mov 16(%0), %%r8; mov 24(%0), %%r9" : : "D"(key) : CLOBBERS);
    return key[7];
}
OUT long results(const unsigned char *key) {
    __asm__ volatile("pxor %%xmm0, %%xmm0; movhps (%0), %%xmm0; movdqu (%0), %%xmm1" : : "D"(key) : "xmm0", "xmm1");
    return key[7];
}
typedef long Callback(long);
__attribute__((noipa)) static long notify(Callback *back) { return back(5) + 1; }
long after_vectors(const unsigned char *key, Callback *back) { long r = vectors(key); return back(50) + r; }
long after_words(const unsigned char *key, Callback *back) { long r = words(key); return back(50) + r; }
long after_results(const unsigned char *key, Callback *back) { long r = results(key); return back(50) + r; }
long in_a_loop(const unsigned char *key, Callback *back) {
    long sum = 0;
    for (int n = 0; n < key[0]; n++) if ((sum += vectors(key)) & 2 && back) sum += back(n + 1000);
    return sum;
}
long through_a_helper(const unsigned char *key, Callback *back) { long r = vectors(key); return notify(back) + r; }
__attribute__((noipa)) static long pass_on(Callback *back) { return notify(back) + 1; }
long through_two(const unsigned char *key, Callback *back) { long r = vectors(key); return pass_on(back) + r; }
long by_last_jump(const unsigned char *key, Callback *back) { return back(vectors(key) + words(key)); }
long after_own_vectors(const unsigned char *key, Callback *back) {
    __asm__ volatile("movdqu (%0), %%xmm12; movq 8(%0), %%mm3; emms" : : "r"(key) : "xmm12");
    return back(50) + 1;
}
OUT void third(const unsigned char *key) {
    __asm__ volatile("mov (%0), %%rdx; mov %%rdx, %%rsi; mov %%rdx, %%rcx" : : "D"(key) : "rdx", CLOBBERS);
}
long after_third(const unsigned char *key, Callback *back) { third(key); return back(50) + 1; }
#define TIMES_4(code) code code code code
long after_many(const unsigned char *key, Callback *back) {
    long sum = 0;
    TIMES_4(TIMES_4(TIMES_4(TIMES_4(sum += words(key); sum += back(50);))))
    return sum;
}

typedef double Floats(double, double, double, double, long, long, long, long, long, long);
OUT double half(long n) { return n / 2.0; }
OUT long next(long n) { __asm__ volatile(""); return n + 1; }
double keeps(Floats *back, long b, long c, long d, long e, long f, double w, double x, double y, double z) {
    return back(w, x, y, z, next(b), b, c, d, e, f) + 1;  /* gcc leaves these where they came */
}
double passes(Floats *back, const unsigned char *key) {
    vectors(key);
    return back(half(key[1]), 2, 3, 4, 5, 6, 7, 8, 9, 10) + 1;
}
typedef struct { long count; double share; } Mixed;
OUT Mixed measure(const unsigned char *key) { vectors(key); return (Mixed){key[2], key[3] / 8.0}; }
double mixes(Floats *back, const unsigned char *key) {
    Mixed found = measure(key);
    return back(found.share, 2, 3, 4, found.count, 6, 7, 8, 9, 10) + 1;
}
typedef struct { long first, second; } Two;
__attribute__((noipa)) static Two both(const unsigned char *key) { vectors(key); return (Two){key[2], key[3]}; }
double hands_on_rdx(Floats *back, const unsigned char *key) {
    return back(1, 2, 3, 4, 5, 6, both(key).second, 8, 9, 10) + 1;
}
typedef __attribute__((ms_abi)) long Microsoft(long);
double across(Microsoft *back, const unsigned char *key, volatile double *in) {
    vectors(key);
    double a = *in, b = *in * 2, c = *in * 3, d = *in * 4;
    long first = back(100);
    return back(first + 100) + a * b + c * d;
}
"""
# The callback saves the registers below its allowance, as the loader does when it binds a symbol.
HOST = r"""
static long back(long n) {
    __asm__ volatile("mov %%rcx, -20000(%%rsp); mov %%rsi, -20008(%%rsp); mov %%r8, -20016(%%rsp);"
                     "mov %%r9, -20024(%%rsp); mov %%rdx, -20032(%%rsp);"
                     "lea -21000(%%rsp), %%r10; and $-16, %%r10; fxsave (%%r10)"
                     : : : "r10", "memory");
    return n;
}
long CALLED(const unsigned char *, long (*)(long));
long op(const unsigned char *key) { return CALLED(key, back); }
"""
PROGRAM = r"""
#include <stdio.h>
double keeps(void *, long, long, long, long, long, double, double, double, double), passes(void *, char *);
double across(void *, char *, double *), mixes(void *, char *), hands_on_rdx(void *, char *);
static double show(double w, double x, double y, double z, long a, long b, long c, long d, long e, long f) {
    return printf("%g %g %g %g %ld %ld %ld %ld %ld %ld\n", w, x, y, z, a, b, c, d, e, f);
}
static __attribute__((ms_abi)) long twice(long n) { return 2 * n; }
int main(void) {
    char key[33] = "0123456789abcdefghijklmnopqrstuv";
    double in = 1.5;
    mixes(show, key), hands_on_rdx(show, key);
    printf("%g %g %g\n", keeps(show, 1, 2, 3, 4, 5, .1, .2, .3, .4), passes(show, key), across(twice, key, &in));
}
"""


@pytest.fixture(params=["gcc", pytest.param("clang", marks=pytest.mark.slow)])
def folders(request, workshop, harden):
    stock = workshop.once("leftovers", request.param, lambda at: library(at, "left", SOURCE, compiler=request.param))
    return stock.parent, harden(stock, isolate=False).path.parent


NAMES = """after_vectors after_words after_results in_a_loop through_a_helper by_last_jump after_own_vectors after_third
    after_many through_two"""


@pytest.mark.parametrize("name", NAMES.split())
def test_a_callback_finds_no_key(workshop, folders, tmp_path, name):
    host = library(tmp_path, "host", HOST, f"-DCALLED={name}", f"-L{folders[0]}", "-lleft")
    assert_wiped(*(outcome(counter(workshop), host, folder=folder) for folder in folders))


def test_arguments_and_values_that_are_kept_in_registers_survive(folders, tmp_path):
    tool("gcc", "-O1", "-xc", "-", f"-L{folders[0]}", "-lleft", "-o", tmp_path / "program", input=PROGRAM)
    before, after = (tool(tmp_path / "program", env={"LD_LIBRARY_PATH": str(folder)}) for folder in folders)
    assert after == before
    assert "0.1 0.2 0.3 0.4 2 1 2 3 4 5" in after


# Without a declaration, the same code may as well return a double beside the long, for the callback.
COPYING = """__attribute__((noipa)) static long copy(const unsigned char *key) {
    __asm__ volatile("movdqu (%0), %%xmm0" : : "D"(key) : "xmm0");
    return key[7];
}
long after_copy(const unsigned char *key, long (*back)(long)) { long r = copy(key); return back(50) + r + 1; }"""
BINDING = """#include <unistd.h>
static long back(long n) { char name[4096]; return !getcwd(name, sizeof name); }
long after_copy(const unsigned char *, long (*)(long));
long op(const unsigned char *key) { return after_copy(key, back); }"""


@pytest.mark.parametrize(("flags", "source"), [("-g0", BINDING), ("-g", HOST)], ids=["kept", "declared"])
def test_what_may_be_a_result_is_settled_by_dwarf_or_else_named_and_allowed_for(workshop, tmp_path, flags, source):
    stock = library(tmp_path / "stock", "copying", COPYING, flags)
    report = rewrite(stock, tmp_path / "hard" / stock.name)
    assert any("callbacks get what an earlier call left" in text for text in report.limits) == (flags == "-g0")
    host = tmp_path / "libhost.so"
    linking = f"-L{stock.parent}", "-lcopying", "-Wl,-z,lazy", "-o", host
    tool("gcc", "-O2", "-shared", "-fPIC", "-DCALLED=after_copy", "-xc", "-", *linking, input=source)
    command = "/usr/bin/env", f"LD_PRELOAD={host}", counter(workshop), host  # so that it is not bound as it is opened
    assert_wiped(*(outcome(*command, folder=tmp_path / each) for each in ("stock", "hard")))
