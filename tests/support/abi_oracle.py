"""Random C signatures, and a program that tests a claim about each against the code that a compiler made for it."""

import random
from dataclasses import dataclass

PRELUDE = """
#include <emmintrin.h>
typedef float v8sf __attribute__((vector_size(32)));
typedef char v4qi __attribute__((vector_size(4)));
typedef double v1df __attribute__((vector_size(8)));
typedef int loose_int __attribute__((aligned(1)));
enum colour { RED, GREEN };
"""
COMMON = ["char", "unsigned short", "int", "long", "void *", "float", "float", "double", "double", "enum colour"]
RARE = ["long double", "__int128", "__float128", "_Complex float", "_Complex double", "_Complex long double"]
RARE += ["__m64", "__m128", "v8sf", "v4qi", "v1df", "loose_int"]
# An x87 value fills 10 of its 16 bytes.
COMPARE = {"long double": "SAME_X87", "_Complex long double": "SAME_X87_PAIR"}

# The shim calls `target` as a trampoline would: it forwards only `claim.stack_bytes` of the arguments, and lets
# through only the claimed bytes of each result register.
HARNESS = r"""
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#define SAME_AT(a, b, at, size) !memcmp((char *)&(a) + at, (char *)&(b) + at, size)
#define SAME(a, b) SAME_AT(a, b, 0, sizeof(a))
#define SAME_X87(a, b) SAME_AT(a, b, 0, 10)
#define SAME_X87_PAIR(a, b) (SAME_X87(a, b) && SAME_AT(a, b, 16, 10))
#define SAME_BITS(a, b) ((a) == (b))
struct { long stack_bytes, x87, rax, rdx; char xmm0[16], xmm1[16]; } __attribute__((aligned(16))) claim;
void *target;
void shim(void);
__asm__(".pushsection .text;"
        ".intel_syntax noprefix; shim: push rbp; mov rbp, rsp; sub rsp, 4096; and rsp, -64; xor r10d, r10d;"
        "1: mov r11, -1; cmp r10, [rip + claim]; jae 2f; mov r11, [rbp + r10 + 16];"
        "2: mov [rsp + r10], r11; add r10, 8; cmp r10, 4096; jb 1b;"
        "call [rip + target];"
        "and rax, [rip + claim + 16]; and rdx, [rip + claim + 24];"
        "pand xmm0, [rip + claim + 32]; pand xmm1, [rip + claim + 48];"
        "cmp qword ptr [rip + claim + 8], 1; ja 3f; fstp tbyte ptr [rsp]; fninit; jb 3f; fld tbyte ptr [rsp];"
        "3: leave; ret; .att_syntax; .popsection");
int arrived;
static void fill(void *start, size_t size) {
    static unsigned state = 1;
    for (unsigned char *byte = start; size--; byte++) *byte = 1 + (state = state * 1103515245 + 12345) / 65536 % 126;
}
static void mask(void *start, size_t size, size_t kept) {
    memset(start, 0, size);
    memset(start, 0xff, kept < size ? kept : size);
}
extern struct entry { void *function; int (*try)(void *); } entries[];
static int works(long index, void *callee) {
    int status;
    if (!fork()) {
        signal(SIGSEGV, _exit);
        _exit(!entries[index].try(callee));
    }
    return wait(&status) > 0 && status == 0;
}
int main(void) {
    for (long index, rax, rdx, xmm0, xmm1;
         scanf("%ld%ld%ld%ld%ld%ld%ld", &index, &claim.stack_bytes, &rax, &rdx, &xmm0, &xmm1, &claim.x87) == 7;) {
        mask(&claim.rax, 8, rax), mask(&claim.rdx, 8, rdx), mask(claim.xmm0, 16, xmm0), mask(claim.xmm1, 16, xmm1);
        target = entries[index].function;
        /* A compiler can lose part of an odd union even in a direct call. */
        puts(!works(index, target) ? "unusable" : works(index, shim) ? "holds" : "broken");
    }
}
"""


@dataclass(frozen=True)
class CType:
    name: str
    leaves: tuple[tuple[str, str], ...]  # the path to each scalar, and the macro that compares it

    def same(self, left, right):
        return " && ".join(f"{macro}({left}{path}, {right}{path})" for path, macro in self.leaves) or "1"


class Program:
    def __init__(self, seed, count):
        self._random = random.Random(seed)
        self._records = []
        self.names = [f"f{index}" for index in range(count)]
        functions = [self._function(name) for name in self.names]
        self.header = PRELUDE + "".join(self._records) + "".join(f"{declared};\n" for declared, _ in functions)
        table = "".join(f"{{{name}, try_{name}}}," for name in self.names)
        bodies = "".join(body for _, body in functions)
        self.source = f"{self.header}{HARNESS}{bodies}struct entry entries[] = {{{table}}};\n"

    def _scalar(self, rare=0.2):
        name = self._random.choice(RARE if self._random.random() < rare else COMMON)
        return CType(name, (("", COMPARE.get(name, "SAME")),))

    def _type(self, chance):
        if self._random.random() > chance:
            return self._scalar()
        members, leaves = [], []
        for index in range(self._random.choice([0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4])):
            roll = self._random.random()
            if roll < 0.06:
                members.append(f"int : {self._random.choice([0, 3, 32])};")
            elif roll < 0.14:
                members.append(f"unsigned long m{index} : {self._random.choice([1, 8, 32, 40])};")
                leaves.append((f".m{index}", "SAME_BITS"))
            else:
                member = self._type(chance / 3)
                count = self._random.choice([0, 1, 2, 2, 3]) if roll < 0.28 else None
                members.append(f"{member.name} m{index}{'' if count is None else [count]};")
                elements = [""] if count is None else [f"[{element}]" for element in range(count)]
                leaves += [(f".m{index}{at}{path}", macro) for at in elements for path, macro in member.leaves]
        name = f"t{len(self._records)}"
        kind = self._random.choice(["struct"] * 3 + ["union"])
        attribute = self._random.choice([""] * 12 + ["packed", "packed", "aligned(16)", "aligned(32)"])
        self._records.append(f"typedef {kind} __attribute__(({attribute})) {{ {' '.join(members)} }} {name};\n")
        return CType(name, tuple(leaves))

    def _function(self, name):
        result = self._type(0.8) if self._random.random() < 0.85 else self._scalar(rare=1)
        types = {f"a{index}": self._type(0.35) for index in range(self._random.choice([1, 2, 7, 10, 14]))}
        declared = f"{result.name} {name}({', '.join(f'{type_.name} {arg}' for arg, type_ in types.items())})"
        values = {f"{name}_{arg}": type_ for arg, type_ in {**types, "result": result}.items()}
        checks = " && ".join(type_.same(arg, f"{name}_{arg}") for arg, type_ in types.items())
        return (
            declared,
            f"""{"".join(f"{type_.name} {value}; " for value, type_ in values.items())}
            {declared} {{ arrived = {checks}; return {name}_result; }}
            static int try_{name}(void *callee) {{
                {"".join(f"fill(&{value}, sizeof {value}); " for value in values)}
                {result.name} got = ((__typeof__(&{name}))callee)({", ".join(f"{name}_{arg}" for arg in types)});
                return arrived && {result.same("got", f"{name}_result")};
            }}\n""",
        )
