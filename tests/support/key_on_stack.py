"""Small libraries whose `op(key)` leaves a key on the stack, and a program that counts the copies."""

import subprocess

from .building import tool

# `EXPAND(name, bytes)` defines a function that fills that much stack with the key.
_PRELUDE = """
#define EXPAND(name, bytes) __attribute__((noinline)) long name(const unsigned char *key) { \\
    unsigned char schedule[bytes]; \\
    for (int at = 0; at < bytes; at++) schedule[at] = key[at % 32]; \\
    __asm__ volatile("" : : "r"(schedule) : "memory"); \\
    return schedule[77] + __COUNTER__; }
"""
# It opens each of its arguments, and calls the `op` of the last on a painted stack.
COUNTER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

static unsigned char key[33], stack[1 << 17];
static long (*op)(const unsigned char *), result;
static void call(void) { result = op(key); }

int main(int count, char **arguments) {
    static ucontext_t caller, callee;
    void *library = NULL;
    for (int n = 1; n < count; n++)
        if (!(library = dlopen(arguments[n], RTLD_NOW))) return puts(dlerror()), 2;
    op = dlsym(library, "op");
    for (int at = 0; at < 32; at++) key[at] = (unsigned char)(0x81 + 3 * at);
    memset(stack, 0x5a, sizeof stack);
    getcontext(&callee);
    callee.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack}, callee.uc_link = &caller;
    makecontext(&callee, call, 0);
    swapcontext(&caller, &callee);
    size_t pieces = 0, untouched = 0;
    while (stack[untouched] == 0x5a) untouched++;
    for (size_t at = 0; at + 8 <= sizeof stack; at++)
        for (int part = 0; part < 32; part += 8) pieces += !memcmp(stack + at, key + part, 8);
    printf("%ld %zu %zu\n", result, pieces, sizeof stack - untouched);
}
"""


def library(folder, name, source, *flags, compiler="gcc"):
    """Builds libNAME.so, which finds its dependencies in its own folder."""
    path, language = folder / f"lib{name}.so", "c++" if "++" in compiler else "c"
    folder.mkdir(exist_ok=True)
    common = "-O2", "-w", "-shared", "-fPIC", f"-Wl,-z,now,-soname,{path.name},-rpath,$ORIGIN", f"-L{folder}"
    tool(compiler, *common, "-x", language, "-", "-xnone", *flags, "-o", path, input=_PRELUDE + source)
    return path


def counter(workshop):
    def make(directory):
        tool("gcc", "-O1", "-Wl,-z,now", "-xc", "-", "-o", directory / "counter", input=COUNTER)
        return directory / "counter"

    return workshop.once("key counter", 0, make)


def outcome(*command, folder=None):
    """The result of `op`, the pieces of the key that it left, and the bytes of stack that it touched."""
    environment = {"LD_LIBRARY_PATH": str(folder)} if folder else {}
    output = subprocess.run(command, env=environment, capture_output=True, check=True, timeout=60).stdout
    return tuple(map(int, output.splitlines()[-1].split()))


def assert_wiped(before, after):
    assert before[1] > 0
    assert after[:2] == (before[0], 0)
