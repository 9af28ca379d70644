"""Writes a driver that calls every function in sodium.h once, with plausible arguments."""

import re

from support.building import tool

PROTOTYPE = re.compile(r"\b((?:crypto|sodium|randombytes)_\w+)\s*\(([^()]*)\)\s*(?:__attribute__[^;]*)?;")
NUMBERS = {"opslimit": 3, "memlimit": 1 << 16, "alg": 2, "N": 16, "r": 2, "p": 2, "variant": 1, "blocksize": 16}
MESSAGE_LENGTHS = {"mlen", "clen", "inlen", "smlen"}

# Each call has a process of its own, as some arguments make libsodium abort.
PROLOGUE = """
#include <sodium.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#include "residue.h"

static unsigned char buffers[12][8192] __attribute__((aligned(64)));
static int status;
#define TRY(name, ...) \\
    if (!fork()) MEASURE(name, R_WORD)(__VA_ARGS__), _exit(0); \\
    wait(&status), printf(#name " %d\\n", status);

SCENARIO(sweep) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    if (sodium_init() < 0) return;
    for (int n = 0; n < 12; n++) memset(buffers[n], n + 1, 200);
"""


def argument(position, parameter):
    if "*" in parameter or "[" in parameter:
        return f"(void *)buffers[{position}]"
    name = parameter.split()[-1]
    return str(NUMBERS.get(name, 1000 if name in MESSAGE_LENGTHS else 32))


def write_sweep(path, exports):
    declared = dict(PROTOTYPE.findall(tool("gcc", "-E", "-P", "-xc", "-", input="#include <sodium.h>")))
    calls = []
    for name in sorted(declared.keys() & exports):
        parameters = [] if declared[name].strip() == "void" else declared[name].split(",")
        calls.append(f"    TRY({', '.join([name, *(argument(*each) for each in enumerate(parameters))])})\n")
    path.write_text(PROLOGUE + "".join(calls) + "}\n")
    return path
