"""Makes up a program from a seed: one of csmith's, and functions with computed gotos and many arguments."""

import random
import re
import subprocess
from dataclasses import dataclass

from support.building import tool

FUNCTIONS = 8
TYPES = ("long", "long", "int", "short", "unsigned char", "double", "struct wide")
WIDE = "(struct wide){{3, 5, 7, 11, 13}}"
HEADER = """
    struct wide { long word[5]; };
    extern unsigned char key[32];
    int csmith_main(void);"""
HELPERS = """
    unsigned char key[32];
    __attribute__((noinline)) static long expand(long n) {
        unsigned char schedule[6000];
        for (int i = 0; i < 6000; i++) schedule[i] = key[i & 31];
        __asm__ volatile("" : : "r"(schedule) : "memory");
        return schedule[n & 1023];
    }
    static long (*volatile by_pointer)(long) = expand;"""
# Each call runs on a painted stack. With an argument it takes the rare steps, which the training run never does.
DRIVER = """
    #include <stdio.h>
    #include <string.h>
    #include <ucontext.h>
    static unsigned char stack[1 << 17];
    static const char *steps;
    static int number;
    static void call(void) {{ long result = 0; switch (number) {{ {cases} }} *(long *)stack = result; }}
    int main(int count, char **unused) {{
        static ucontext_t back, painted;
        steps = count > 1 ? "\\0\\1\\2\\0\\3\\1\\4" : "\\0\\0\\0\\0\\0\\0\\4";
        for (int i = 0; i < 32; i++) key[i] = 0x31 + i * 37;
        for (int round = count > 1 ? 1 : 200; round--;)
            for (number = 0; number < {functions}; number++) {{
                memset(stack, 0xa5, sizeof stack), getcontext(&painted);
                painted.uc_stack = (stack_t){{stack, 0, sizeof stack}}, painted.uc_link = &back;
                makecontext(&painted, call, 0), swapcontext(&back, &painted);
                if (count > 1) printf("%ld\\n", *(long *)stack);
                for (size_t at = 0; count > 1 && at + 32 <= sizeof stack; at++)
                    if (!memcmp(stack + at, key, 32)) fprintf(stderr, "made_%d\\n", number), at = sizeof stack;
            }}
        return csmith_main();
    }}"""
LEVELS = ("-O0", "-O1", "-O2", "-O2", "-O2", "-O3", "-Os")
THUNKS = {
    "gcc": (
        "-mindirect-branch=thunk",
        "-mindirect-branch=thunk-inline",
        "-mfunction-return=thunk",
        "-mfunction-return=thunk-inline",
        "-mindirect-branch=thunk -mfunction-return=thunk",
    ),
    "clang": ("-mretpoline",),
}
LTO = {"gcc": ("-flto", "-flto-partition=one"), "clang": ("-flto",)}  # gcc parts a table of labels from its function
SPLITTING = {"gcc": "-freorder-blocks-and-partition", "clang": "-fsplit-machine-functions"}
OTHER_FLAGS = (
    "-fstack-protector-strong",
    "-fstack-clash-protection",
    "-D_FORTIFY_SOURCE=2",
    "-ftrivial-auto-var-init=pattern",
    "-fno-omit-frame-pointer",
    "-ffunction-sections",
    "-fno-plt",
    "-fno-semantic-interposition",
    "-Wl,-z,now",
)


@dataclass(frozen=True)
class Recipe:
    compiler: str
    flags: tuple[str, ...]
    has_feedback: bool
    kind: str  # "library", "-pie" or "-no-pie"
    every_function: bool
    is_stripped: bool


def choose_recipe(seed):
    chance, compiler = random.Random(f"recipe {seed}"), ("gcc", "clang")[seed % 2]
    flags = [chance.choice(LEVELS), *(flag for flag in OTHER_FLAGS if chance.random() < 0.25)]
    has_feedback, has_lto = chance.random() < 0.6, chance.random() < 0.3
    if chance.random() < 0.35:
        flags += [*chance.choice(THUNKS[compiler]).split(), "-fcf-protection=none"]
    elif chance.random() < 0.3:
        flags.append("-fcf-protection=full")
    if has_feedback and chance.random() < 0.8:
        flags.append(SPLITTING[compiler])
    if compiler == "gcc" and chance.random() < 0.15:
        flags.append("-fzero-call-used-regs=used-gpr")
    linkers = ("bfd", "gold", "lld", "mold") if not has_lto else ("bfd",) if compiler == "gcc" else ("lld",)
    flags += [f"-fuse-ld={chance.choice(linkers)}", *LTO[compiler] * has_lto]
    kind = chance.choice(("library", "library", "library", "-pie", "-no-pie"))
    every_function = kind != "library" and chance.random() < 0.5
    return Recipe(compiler, tuple(flags), has_feedback, kind, every_function, is_stripped=chance.random() < 0.5)


def _term(chance, number, kind):
    return f"a{number}.word[{chance.choice(['2', '(sum & 3)'])}]" if kind == "struct wide" else f"(long)a{number}"


def _rare_step(chance, types, is_leaf):
    terms = " + ".join(_term(chance, n, kind) for n, kind in enumerate(types) if chance.random() < 0.5) or "1"
    local = "volatile long kept[4]; kept[sum & 3] = sum; sum += kept[sum & 3];"
    calls = (
        "sum += expand(sum);",
        "sum += by_pointer(sum);",
        "volatile char row[(sum & 63) + 1]; row[0] = sum; sum += row[0] + expand(sum);",
    )
    return f"{{ sum = sum * 3 + {terms}; {chance.choice(('', local) if is_leaf else calls)} }}"


def _function(chance, name, types):
    is_leaf, style = chance.random() < 0.3, chance.choice(("pointers", "pointers", "writable", "automatic", "switch"))
    steps = ["sum++;", *(_rare_step(chance, types, is_leaf) for _ in range(3)), "return sum;"]
    labels = ", ".join(f"&&step{n}" for n in range(len(steps)))
    parameters = ", ".join(["const char *at", *(f"{kind} a{n}" for n, kind in enumerate(types))])
    if style == "switch":
        cases = " ".join(f"case {n}: {step} break;" for n, step in enumerate(steps))
        body = f"for (;;) switch (*at++) {{ {cases} default: __builtin_unreachable(); }}"
    else:
        table = {"pointers": "static void *const", "writable": "static void *volatile", "automatic": "void *"}[style]
        body = f"{table} table[] = {{{labels}}}; goto *table[*at++];"
        body += " ".join(f"step{n}: {step} goto *table[*at++];" for n, step in enumerate(steps))
    return f"long {name}({parameters})", f"{{ long sum = 0; {body} }}"


def write_sources(seed, directory):
    chance, declared, defined, cases = random.Random(seed), [], [], []
    for number in range(FUNCTIONS):
        types = [chance.choice(TYPES) for _ in range(chance.choice((2, 7, 9, 14)))]
        signature, body = _function(chance, f"made_{number}", types)
        values = (WIDE if kind == "struct wide" else str(n + 2) for n, kind in enumerate(types))
        declared.append(f"{signature};")
        defined.append(f"__attribute__((noinline)) {signature} {body}")
        cases.append(f"case {number}: result = made_{number}(steps, {', '.join(values)}); break;")
    header = "\n".join([HEADER, *declared])
    (directory / "made.c").write_text("\n".join([header, HELPERS, *defined]))
    (directory / "main.c").write_text(header + DRIVER.format(cases=" ".join(cases), functions=FUNCTIONS))
    _write_csmith(seed, directory)


def _write_csmith(seed, directory):
    """Some of its programs never end, so those are passed over."""
    shape = "--no-argc", "--max-funcs", "6", "--max-block-depth", "4", "--quiet"
    for attempt in range(100 * seed, 100 * seed + 100):
        source = tool("csmith", "--seed", str(attempt), *shape, cwd=directory)
        (directory / "random.c").write_text(source)
        tool("gcc", "-w", "-I/usr/include/csmith", "random.c", "-o", "trial", cwd=directory)
        if subprocess.run(["timeout", "0.5", directory / "trial"], capture_output=True).returncode == 0:
            exported = re.sub(r"^static (?=.* func_\d+\()", "", source, flags=re.MULTILINE)
            renamed = exported.replace("int main (", "__attribute__((noinline)) int csmith_main (")
            (directory / "random.c").write_text(renamed)
            return
    raise AssertionError("none of csmith's programs ends")


def build(recipe, directory):
    """Gives the file to harden. The program is stock/main."""
    stock = directory / "stock"
    stock.mkdir()
    base = recipe.compiler, "-w", "-I/usr/include/csmith", *recipe.flags

    def link(*more):
        if recipe.kind != "library":
            code = "-fno-pie" if recipe.kind == "-no-pie" else "-fPIE"
            tool(*base, *more, code, recipe.kind, "made.c", "random.c", "main.c", "-o", "stock/main", cwd=directory)
            return stock / "main"
        tool(*base, *more, "-shared", "-fPIC", "made.c", "random.c", "-o", "stock/libmade.so", cwd=directory)
        tool("gcc", "-w", "-O1", "main.c", "-Lstock", "-lmade", "-Wl,-z,now", "-o", "stock/main", cwd=directory)
        return stock / "libmade.so"

    if not recipe.has_feedback:
        return link()
    link("-fprofile-generate")
    tool(stock / "main", cwd=directory, env={"LD_LIBRARY_PATH": stock, "LLVM_PROFILE_FILE": "raw"})
    if recipe.compiler == "gcc":
        return link("-fprofile-use")
    tool("llvm-profdata-14", "merge", "raw", "-o", "profile", cwd=directory)
    return link("-fprofile-use=profile")
