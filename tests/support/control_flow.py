"""Generates a library whose functions call each other and their caller in every way that shapes a stack."""

import random

FUNCTIONS = 14
HEAD = """
#include <stdarg.h>
#include "mixed.h"

/* Only memory ever holds the secret, so no callback can spill it. */
#define LEAVE(place) __asm__ volatile("mov %1, %0; xor %2, %0" : "=m"(place) : "r"(tag), "r"(TAG_MASK))
#define FRAME(words) long frame[words]; LEAVE(frame[0]); LEAVE(frame[words - 1])
#define KEEP(value) __asm__ volatile("" : "+r"(value))
#define HIDDEN __attribute__((visibility("hidden"), noinline))
#define SHOWN __attribute__((noinline))
"""


def library(seed):
    chance = random.Random(seed)
    variadic = {n for n in range(FUNCTIONS) if chance.random() < 0.25}
    source = [HEAD, *(f"{_signature(n, variadic)};" for n in range(FUNCTIONS))]
    plain = [n for n in range(FUNCTIONS) if n not in variadic]
    source.append(f"static step *volatile table[] = {{{', '.join(f'f{n}' for n in plain)}}};")
    source += [_function(chance, n, variadic, len(plain)) for n in range(FUNCTIONS)]
    rows = ", ".join(f"{{(step *)f{n}, {int(n in variadic)}}}" for n in range(0, FUNCTIONS, 2))
    source.append(f"const struct entry entries[] = {{{rows}, {{0}}}};")
    return "\n".join(source)


def _signature(number, variadic):
    rest = ", int count, ..." if number in variadic else ""
    return f"{'HIDDEN' if number % 2 else 'SHOWN'} long f{number}(void *back, long tag, long fuel{rest})"


def _call(chance, variadic, pointers):
    kind = chance.choice(["direct", "direct", "pointer", "back"])
    if kind == "back":
        return "((step *)back)(back, tag, fuel - 1)"
    if kind == "pointer":
        return f"table[{chance.randrange(pointers)}](back, tag, fuel - 1)"
    number = chance.randrange(FUNCTIONS)
    count = chance.choice([0, 2, 9])
    rest = "".join([f", {count}", *(f", {n}L" for n in range(count))]) if number in variadic else ""
    return f"f{number}(back, tag, fuel - 1{rest})"


def _function(chance, number, variadic, pointers):
    """The large frames stay unwritten but for their ends, as buffers do, so what lay there before survives."""
    if chance.random() < 0.2:  # a wrapper, which the compiler ends with a jump
        return f"{_signature(number, variadic)} {{ return fuel <= 0 ? 1 : {_call(chance, variadic, pointers)}; }}"
    lines = [f"FRAME({chance.choice([1, 3, 20, 20, 90, 400])});", f"long sum = {number} + fuel;"]
    if number in variadic:
        lines.append("va_list list; va_start(list, count);")
        lines.append("while (count--) sum = 3 * sum + va_arg(list, long);\nva_end(list);")
    lines.append("if (fuel <= 0) return sum;")
    for _ in range(chance.randint(1, 3)):
        step = f"sum = 5 * sum + {_call(chance, variadic, pointers)}; KEEP(sum);"
        lines.append(
            chance.choice(
                [
                    step,
                    step,
                    f"if (sum & 4) {{ {step} }}",
                    f"{{ long rows[1 + (sum & 511)]; LEAVE(rows[0]); {step} LEAVE(rows[0]); }}",
                    "if (sum & 2) { long rare[1500]; LEAVE(rare[0]); }",
                ]
            )
        )
    ending = f"return {_call(chance, variadic, pointers)};" if chance.random() < 0.5 else "return sum;"
    return "\n".join([f"{_signature(number, variadic)} {{", *lines, ending, "}"])
