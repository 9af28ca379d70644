"""Generates a library that leaves a key in every result register, and callers that treat its results in many ways."""

import random
from typing import NamedTuple


class Type(NamedTuple):
    definition: str
    value: str  # from `n`
    shown: str  # a `printf` of `r`


TYPES = {
    "int": Type("int", "n * 3", '"%d\\n", r'),
    "long": Type("long", "n * 0x100000003L", '"%ld\\n", r'),
    "float": Type("float", "n * 0.25f", '"%g\\n", r'),
    "double": Type("double", "n * 1.5", '"%g\\n", r'),
    "pair": Type("struct { long a, b; }", "{n + 1, n * 7}", '"%ld %ld %d\\n", r.a, r.b, 0'),
    "doubles": Type("struct { double a, b; }", "{n * 0.5, n * 2.5}", '"%g %g\\n", r.a, r.b'),
    "floats": Type("struct { float a[4]; }", "{{n, n + 1, n + 2, n + 3}}", '"%g %g %g\\n", r.a[0], r.a[1], r.a[3]'),
    "mixed": Type("struct { long a; double b; }", "{n + 2, n * 0.75}", '"%ld %g\\n", r.a, r.b'),
    "large": Type("struct { long a[4]; }", "{{n, 2, 3, n * 5}}", '"%ld %ld\\n", r.a[0], r.a[3]'),
    "vector": Type("int __attribute__((vector_size(16)))", "{n, 2, n * 3, n * 4}", '"%d %d %d\\n", r[0], r[2], r[3]'),
    "extended": Type("long double", "n * 1.25L", '"%Lg\\n", r'),
    "complex": Type(
        "_Complex long double", "__builtin_complex(n * 1.0L, n * 2.0L)", '"%Lg\\n", __real__ r * __imag__ r'
    ),
}
WIDE = {"wide": Type("long __attribute__((vector_size(32)))", "{n, 2, n * 3, n * 4}", '"%ld %ld\\n", r[1], r[3]')}
# How a call reaches the function `f`: through wrappers in the program, and in two other libraries.
ROUTES = ("f", "pointer_f", "near_f", "near_tail_f", "far_f", "far_tail_f", "farther_f")

_KEY = """
    extern const unsigned long key[4];
    #define KEY_WORD 0x5EC2E75EC2E75EC2"""
_LEAK = r"""
    const unsigned long key[4] = {KEY_WORD, KEY_WORD, KEY_WORD, KEY_WORD};
    #ifdef __AVX__
    #define VECTORS "vmovdqu (%0), %%ymm0; vmovdqu (%0), %%ymm1; vmovdqu %%ymm1, %1;"
    #else
    #define VECTORS "movdqu (%0), %%xmm0; movdqu (%0), %%xmm1; movdqu %%xmm1, %1;"
    #endif
    static char copy[32];
    #define LEAK(n) __asm__ volatile("movq (%0), %%mm0; movq (%0), %%mm1; emms; mov (%0), %%rax; mov (%0), %%rdx;" \
        VECTORS : "+S"(source), "=m"(copy), "+D"(n) : : "rax", "rdx", "xmm0", "xmm1", "mm0", "mm1")"""
# `int3` shows the registers as they are, and reads none. The handler counts the words of the key in them.
WATCH = r"""
    #define _GNU_SOURCE
    #include <signal.h>
    #include <stdio.h>
    #include <ucontext.h>
    #define LOOK() __asm__ volatile("int3")
    static void look(int number, siginfo_t *about, void *saved) {
        mcontext_t *context = &((ucontext_t *)saved)->uc_mcontext;
        const volatile unsigned long *area = (void *)context->fpregs, word = 0x5EC2E75EC2E75EC2;
        int count = (context->gregs[REG_RAX] == word) + (context->gregs[REG_RDX] == word);
        for (int at = 32 / 8; at < (160 + 32) / 8; at++)
            count += area[at] == word;
        for (int at = 576 / 8; at < (576 + 32) / 8 && area[512 / 8] & 4; at++)
            count += area[at] == word;
        fprintf(stderr, "%d\n", count);
    }
    __attribute__((constructor)) static void watch(void) {
        sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = look, .sa_flags = SA_SIGINFO}, 0);
    }"""


class Sources(NamedTuple):
    library: str
    far: str
    farther: str
    program: str
    calls: list[str]  # one for each LOOK


def generate(seed, has_avx=False, count=40):
    chance, types = random.Random(seed), TYPES | (WIDE if has_avx else {})
    header = (
        "\n".join(f"typedef {each.definition} t_{name};" for name, each in types.items()) + "\ntypedef void t_void;"
    )
    names = [*types, "void"]
    header += "".join(
        f"\nt_{name} {route}_{name}(int);" for name in names for route in ROUTES if "pointer" not in route
    )
    library, far, farther, program = [header, _KEY, _LEAK], [header], [header], [WATCH, header]
    for name in names:
        result = f"t_{name} r = {types[name].value}; return r;" if name in types else ""
        library.append(f"t_{name} f_{name}(int n) {{ const void *source = key; LEAK(n); {result} }}")
        far += [_wrapper(name, "far_f", "f"), _wrapper(name, "far_tail_f", "f", is_tail=True)]
        farther.append(_wrapper(name, "farther_f", "far_f"))
        program += [_wrapper(name, "near_f", "f"), _wrapper(name, "near_tail_f", "near_f", is_tail=True)]
        program.append(f"t_{name} (*volatile pointer_f_{name})(int) = f_{name};")
    calls, body = [], []
    for number in range(count):
        name, route, is_used = chance.choice(names), chance.choice(ROUTES), chance.random() < 0.6
        call = f"{route}_{name}({number + 1})"
        calls.append(call if is_used else f"(void){call}")
        if name in types and is_used:
            # A format of its own is loaded on the way to `printf`, and so shows that rdx is no argument.
            body.append(f'{{ t_{name} r = {call}; LOOK(); printf("{number}: " {types[name].shown}); }}')
        else:
            body.append(f'{call}; LOOK(); puts("done");')
    program.append("int main(void) {\n" + "\n".join(body) + "\n}")
    return Sources(*("\n".join(each) for each in (library, far, farther, program)), calls)


def _wrapper(name, own, callee, is_tail=False):
    start, call = f"__attribute__((noinline)) t_{name} {own}_{name}(int n)", f"{callee}_{name}(n)"
    if is_tail:
        return f"{start} {{ {'' if name == 'void' else 'return '}{call}; }}"
    after = '__asm__ volatile("nop" ::: "memory");'
    return (
        f"{start} {{ {call}; {after} }}" if name == "void" else f"{start} {{ t_{name} r = {call}; {after} return r; }}"
    )
