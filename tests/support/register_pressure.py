"""Generates a library whose functions hold many values across calls to others that use few registers."""

import random

FUNCTIONS = 16
HEAD = """
#include <stdarg.h>

typedef unsigned long word;
#define KEEP(value) __asm__ volatile("" : "+r"(value))
#define KEEP_REAL(value) __asm__ volatile("" : "+x"(value))
"""
MAIN = """
#include <stdio.h>
extern unsigned long (*const entries[])(unsigned long, unsigned long);
int main(void) {
    for (int n = 0; entries[n]; n++)
        for (int fuel = 0; fuel < 4; fuel++) printf("%lx\\n", entries[n](0x9e3779b97f4a7c15 * (n + fuel + 1), fuel));
}
"""
LINKAGES = ("static", "static", "static", '__attribute__((visibility("hidden")))', "")


def library(seed):
    chance = random.Random(seed)
    shapes = [_shape(chance) for _ in range(FUNCTIONS)]
    source = [HEAD, *(f"{_signature(n, shapes)};" for n in range(FUNCTIONS))]
    source += [_function(chance, n, shapes) for n in range(FUNCTIONS)]
    for n in range(FUNCTIONS):
        source.append(f"word entry{n}(word a, word fuel) {{ return {_call(chance, n, shapes)} + a; }}")
    rows = ", ".join(f"entry{n}" for n in range(FUNCTIONS))
    return "\n".join([*source, f"word (*const entries[])(word, word) = {{{rows}, 0}};"])


def _shape(chance):
    """The linkage, and the arguments after the first two: their number, or None for a variadic function."""
    return chance.choice(LINKAGES), chance.choice([0, 0, 0, 0, 1, 6, None])


def _signature(number, shapes):
    linkage, more = shapes[number]
    rest = ", ..." if more is None else "".join(f", word b{n}" for n in range(more))
    return f"{linkage} __attribute__((noinline)) word f{number}(word a, word fuel{rest})"


def _call(chance, number, shapes, fuel="fuel"):
    more = shapes[number][1]
    rest = "".join(f", a + {chance.randrange(99)}" for _ in range(7 if more is None else more))
    return f"f{number}(a + {chance.randrange(99)}, {fuel}{rest})"


def _function(chance, number, shapes):
    """It mostly calls itself and those before it, since only then does the compiler know what a call destroys."""

    def call():
        callee = chance.choice([number, chance.randint(0, number), chance.randint(0, number)])
        return _call(chance, chance.randrange(FUNCTIONS) if chance.random() < 0.05 else callee, shapes, "fuel - 1")

    is_heavy = chance.random() < number / FUNCTIONS
    words, reals = (chance.randint(6, 14), chance.choice([0, 4, 14])) if is_heavy else (chance.randint(0, 2), 0)
    size, more = chance.choice([1, 1, 40, 400, 1500]), shapes[number][1]
    lines = [f"volatile word frame[{size}]; frame[0] = a;", *(f"a = 3 * a + b{n};" for n in range(more or 0))]
    if more is None:
        lines.append("va_list list; va_start(list, fuel);")
        lines.append("for (int n = 0; n < 7; n++) a += va_arg(list, word);\nva_end(list);")
    lines.append("if (!fuel) return a + frame[0];")
    lines += [f"word w{n} = a * {2 * n + 3}; KEEP(w{n});" for n in range(words)]
    lines += [f"double d{n} = (int)a + {n}.0; KEEP_REAL(d{n});" for n in range(reals)]
    for _ in range(chance.randint(0, 2)):
        step = f"a += {call()};"
        rows = f"{{ volatile word rows[1 + (a & 511)]; rows[0] = a; {step} a ^= rows[0]; }}"
        rare = "if (a & 2) { volatile word rare[1500]; rare[0] = a; a += rare[0]; }"
        lines.append(chance.choice([step, step, step, f"if (a & 4) {step}", rows, rare]))
    lines += [f"KEEP(w{n}); a = 5 * a + w{n};" for n in range(words)]
    lines += [f"KEEP_REAL(d{n}); a = 5 * a + (long)d{n};" for n in range(reals)]
    ending = f"return {call()};" if chance.random() < 0.3 else "return a + frame[0];"
    return "\n".join([f"{_signature(number, shapes)} {{", *lines, ending, "}"])
