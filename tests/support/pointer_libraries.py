"""Makes up libraries that pass function pointers about by the means in pointer_means.toml."""

import itertools
import random
import re
import tomllib
from dataclasses import dataclass

from .building import INCLUDES, SUPPORT, need, tool

MEANS = tomllib.loads((SUPPORT / "pointer_means.toml").read_text())
ROUTES = 8
# Compiler, file name, and the groups of means that it takes.
LANGUAGES = [
    ("gcc", "lib.c", ["c", "gcc"]),
    ("clang", "lib.c", ["c", "clang"]),
    ("g++", "lib.cpp", ["c", "c++"]),
    ("clang++", "lib.cpp", ["c", "c++", "clang"]),
    ("rustc", "lib.rs", ["rust"]),
]
C_FLAGS = ["-fno-plt", "-Wl,-z,now", "-Wl,-Bsymbolic", "-fcf-protection", "-fno-semantic-interposition"]
C_FLAGS += [
    "-fstack-protector-strong",
    "-fno-omit-frame-pointer",
    "-mtls-dialect=gnu2",
    "-fpatchable-function-entry=4,2",
]
RETPOLINE = {"gcc": "-mindirect-branch=thunk", "g++": "-mindirect-branch=thunk"}
RELATIVE_VTABLES = "-fexperimental-relative-c++-abi-vtables"
# With these a pointer may be beyond redirecting, and then it is enough that the report says so.
HARD_FLAGS = {"-mcmodel=large", "-fno-asynchronous-unwind-tables", RELATIVE_VTABLES}
HARD_SOURCES = {"offsets"}


@dataclass(frozen=True)
class Route:
    means: list[str]
    export: str
    choice: int
    functions: list[str]  # one of these leaves the secret
    is_hard: bool


def _expand(text, number, functions):
    def repeat(match):
        return " ".join(
            re.sub(r"\bF\b", name, re.sub(r"(\b|(?<=_))N\b", str(n), match[1])) for n, name in enumerate(functions)
        )

    text = re.sub("«(.*?)»", repeat, text, flags=re.DOTALL).replace("@", str(number))
    for word, value in (("FIRST", functions[0]), ("ALL", ", ".join(functions)), ("COUNT", str(len(functions)))):
        text = re.sub(rf"\b{word}\b", value, text)
    return text


def _route(rng, groups, numbers, flags):
    """Its source text, and how to call it."""

    def pick(kind):
        means = {name: step for group in groups for name, step in MEANS[group].get(kind, {}).items()}
        return rng.choice([(name, step) for name, step in means.items() if not {*step.get("not_with", ())} & {*flags}])

    steps = [pick("sources"), *(pick("carriers") for _ in range(rng.choice([0, 0, 1, 1, 2, 3]))), pick("sinks")]
    has_list = re.search(r"«|\bALL\b", str(steps[0][1]))
    tops, body, functions = [], "", []
    for number in itertools.islice(numbers, rng.choice([1, 2, 2, 3, 5, 18]) if has_list else 1):
        # Some fit in a callback's allowance, some need a mark, and some a stack probe.
        leak = MEANS[groups[0]]["leak"].replace("WORDS", str(rng.choice([60, 300, 700, 1500])))
        functions.append(f"leak_{number}_")
        tops.append(leak.replace("NAME", functions[-1]).replace("NUMBER", str(number)))
    for (_, step), number in zip(steps, numbers, strict=False):
        tops.append(_expand(step.get("top", ""), number, functions).replace("BODY", body))
        body += _expand(step.get("body", ""), number, functions) + "\n"
    means = [name for name, _ in steps]
    export, choice = f"{steps[-1][1]['export']}{number}", rng.randrange(len(functions))
    is_hard = means[0] in HARD_SOURCES or not HARD_FLAGS.isdisjoint(flags)
    # Such a jump replaces a return address while its function's frame is in place, which the walk does not follow.
    is_hard |= "computed-goto" in means and not {*RETPOLINE.values(), "-mretpoline"}.isdisjoint(flags)
    return "\n".join(tops), Route(means, export, choice, functions, is_hard)


def _flags(rng, compiler):
    linker = rng.choice(["bfd", "bfd", "gold", "lld", "mold"])
    need(f"ld.{linker}")
    if compiler == "rustc":
        level = rng.choice("0123sz")
        return ["--edition=2021", "--crate-type=cdylib", "-Cpanic=abort", "-Clto", f"-Copt-level={level}"]
    flags = [rng.choice(["-O0", "-O1", "-O2", "-O2", "-O3", "-Os"]), *rng.sample(C_FLAGS, rng.randrange(3))]
    rare = [RETPOLINE.get(compiler, "-mretpoline"), "-mcmodel=large", "-fno-asynchronous-unwind-tables"]
    if compiler == "clang++":
        rare.append(RELATIVE_VTABLES)
    if rng.random() < 0.25:
        flags = [flags[0], rng.choice(rare)]
    if "clang" in compiler:
        flags = [flag for flag in flags if "tls-dialect" not in flag]
    if "-mcmodel=large" in flags:
        linker = "bfd"
    return ["-shared", "-fPIC", "-w", *INCLUDES, f"-fuse-ld={linker}", *flags]


def build(seed, directory):
    """Writes directory/lib.so, not stripped, and gives its routes."""
    rng, numbers = random.Random(seed), itertools.count(1)
    compiler, name, groups = LANGUAGES[seed % len(LANGUAGES)]
    flags = _flags(rng, compiler)
    texts, routes = zip(*(_route(rng, groups, numbers, [compiler, *flags]) for _ in range(ROUTES)), strict=True)
    if compiler == "clang" and any("clones" in route.means for route in routes):
        # mold links clang's clones wrongly, and with -fno-plt so do gold and lld.
        flags = [flag.replace("=mold", "=lld") for flag in flags if flag != "-fno-plt"]
    (directory / name).write_text("\n".join([f"// {compiler} {' '.join(flags)}", MEANS[groups[0]]["prelude"], *texts]))
    tool(compiler, *flags, name, "-o", "lib.so", cwd=directory)
    return routes
