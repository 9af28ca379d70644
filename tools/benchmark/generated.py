"""A library of any size, with the same mix of code at every size."""

import random
from pathlib import Path

from tools.cache import cached, fingerprint, run

FUNCTIONS_PER_UNIT = 5

# Each unit calls into an earlier one, so the call graph is connected and deepens as it grows.
UNIT = """
static __attribute__((noinline)) int mix{n}(const unsigned char *key, int round)
{{
    volatile unsigned char state[{frame}];
    for (unsigned i = 0; i < sizeof state; i++)
        state[i] = key[i % 32] ^ (round + {n});
    return state[round % {frame}];
}}
static __attribute__((noinline)) int choose{n}(const unsigned char *key, int mode)
{{
    switch (mode) {{
    case 0: return mix{n}(key, 1) + 1;
    case 1: return mix{n}(key, 2) * 3;
    case 2: return mix{n}(key + 1, 3) - 5;
    case 3: return key[3] ^ {n};
    case 4: return bounded{earlier}(key, key[0]) + 7;
    default: return -1;
    }}
}}
int bounded{n}(const unsigned char *key, int mode) {{ return choose{n}(key, mode) + 1; }}
int (*volatile implementation{n})(const unsigned char *, int) = mix{n};
int indirect{n}(const unsigned char *key, int mode) {{ return implementation{n}(key, mode) + 1; }}
int recursive{n}(const unsigned char *key, int depth)
{{
    return depth ? mix{n}(key, recursive{n}(key, depth - 1)) : 0;
}}
"""


def generated_library(functions: int) -> Path:
    chooser = random.Random(0)
    source = "int bounded0(const unsigned char *key, int mode) { return key[mode]; }\n" + "".join(
        UNIT.format(n=n, earlier=chooser.randrange(n), frame=chooser.choice((32, 64, 256, 1024)))
        for n in range(1, functions // FUNCTIONS_PER_UNIT + 1)
    )

    def fill(folder: Path) -> None:
        (folder / "generated.c").write_text(source)
        run("cc", "-O1", "-shared", "-fPIC", "-s", "-o", "libgenerated.so", "generated.c", cwd=folder)

    return cached(f"build/generated-{fingerprint([source])}", fill) / "libgenerated.so"
