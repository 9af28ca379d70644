"""Makes up a C library, its header and its driver from a seed."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Type:
    name: str
    size: int
    alignment: int
    leaves: tuple[tuple[str, int, "Type | None"], ...]  # (path to a scalar, its offset, its type; None for itself)
    kind: str = "aggregate"  # or the psABI class of a scalar: integer, sse or x87
    definition: str = ""

    def scalars(self):
        return [(path, offset, leaf or self) for path, offset, leaf in self.leaves]


def scalar(name, size, kind):
    return Type(name, size, size, (("", 0, None),), kind)


FLOAT, DOUBLE, LONG = scalar("float", 4, "sse"), scalar("double", 8, "sse"), scalar("long", 8, "integer")
LONG_DOUBLE = scalar("long double", 16, "x87")
MEMBERS = [
    scalar("_Bool", 1, "integer"),
    scalar("signed char", 1, "integer"),
    scalar("unsigned char", 1, "integer"),
    scalar("short", 2, "integer"),
    scalar("unsigned short", 2, "integer"),
    scalar("int", 4, "integer"),
    scalar("unsigned", 4, "integer"),
    *[LONG, FLOAT, DOUBLE] * 2,
]
SCALARS = [*MEMBERS, LONG_DOUBLE, scalar("__int128", 16, "integer")]
BODIES = ("direct", "direct", "tail call", "pointer", "escape", "recursion", "alloca", "untouched")


def round_up(value, alignment):
    return -(-value // alignment) * alignment


def make_struct(rng, name, earlier):
    size, alignment, leaves, members = 0, 1, [], []
    for n in range(rng.choice([1, 2, 2, 3, 5])):
        member = rng.choice([*MEMBERS, *MEMBERS, LONG_DOUBLE, *earlier[-2:]])
        count = rng.choice([0, 0, 0, 0, 2, 3] if member.size < 32 else [0])
        members.append(f"{member.name} m{n}{f'[{count}]' if count else ''};")
        size, alignment = round_up(size, member.alignment), max(alignment, member.alignment)
        for element in [f".m{n}[{index}]" for index in range(count)] or [f".m{n}"]:
            leaves += [(element + path, size + offset, leaf) for path, offset, leaf in member.scalars()]
            size += member.size
    definition = f"typedef struct {{ {' '.join(members)} }} {name};"
    return Type(name, round_up(size, alignment), alignment, tuple(leaves), definition=definition)


def result_registers(result):
    """The RESULTS(...) of residue.h, by the psABI's rules. Padding inside an eightbyte counts as result."""
    if result is None:
        return "R_VOID"
    if result.size > 16:
        return "R_WORD"
    if any(leaf.kind == "x87" for _, _, leaf in result.scalars()):
        return "RESULTS(0, 0, 0, 0, 1)"
    general, vector = [], []
    for start in range(0, result.size, 8):
        kinds = {leaf.kind for _, at, leaf in result.scalars() if at < start + 8 and at + leaf.size > start}
        (general if "integer" in kinds else vector).append(4 if result.size - start <= 4 else 8)
    return f"RESULTS({', '.join(map(str, [*[*general, 0, 0][:2], *[*vector, 0, 0][:2], 0]))})"


def fill(variable, type_, source):
    return "".join(
        f"{variable}{path} = ({source} + {n}) % 251 - 99; " for n, (path, _, _) in enumerate(type_.scalars())
    )


def make_function(rng, name, types):
    """Returns its prototype, its definition and a call of it."""
    parameters = [rng.choice(types) for _ in range(rng.choice([0, 1, 3, 6, 8, 10, 14, 20]))]
    body = rng.choice(BODIES)
    result = rng.choice(parameters) if body == "untouched" and parameters else rng.choice([*types, None, None, None])
    result_name = result.name if result else "void"
    declared = ", ".join(f"{type_.name} p{n}" for n, type_ in enumerate(parameters)) or "void"
    passed = ", ".join(f"p{n}" for n in range(len(parameters)))

    work = "long h = 1; "
    for n, type_ in enumerate(parameters):
        if rng.random() < 0.2:
            continue
        holder = f"p{n}"
        if body == "escape":
            work += f"{type_.name} *volatile q{n} = &p{n}; "
            holder = f"(*q{n})"
        work += "".join(f"h = (h * 31 + (long){holder}{path}) & 0xffffff; " for path, _, _ in type_.scalars())
    work += {"recursion": "h += descend(h % 50); ", "alloca": "secret_to_memory(alloca(h % 9000 + 8), 1); "}.get(
        body, ""
    )
    work += f"observed = h; LEAK({rng.choice([8, 120, 500, 5000])}); "
    if result:
        work += f"{result.name} r; memset(&r, 0, sizeof r); {fill('r', result, 'h')}return r;"
    if body == "untouched" and parameters:
        work = f"volatile unsigned long w[1]; secret_to_memory(w, 1); return p{parameters.index(result)};"

    prototype = f"{result_name} {name}({declared})"
    definition = f"{prototype} {{ {work} }}"
    if body in {"tail call", "pointer"}:
        definition = f"INTERNAL {result_name} inner_{name}({declared}) {{ {work} }}\n"
        callee = f"inner_{name}"
        if body == "pointer":
            definition += f"static __typeof__({callee}) *volatile to_{name} = {callee};\n"
            callee = f"to_{name}"
        definition += f"{prototype} {{ {'return ' if result else ''}{callee}({passed}); }}"

    call = "".join(f"{t.name} p{n}; {fill(f'p{n}', t, rng.randrange(999))}" for n, t in enumerate(parameters))
    call += f"{f'{result.name} r = ' if result else ''}MEASURE({name}, {result_registers(result)})({passed}); "
    call += f'printf("{name} %ld", observed); '
    call += "".join(f'printf(" %La", (long double)r{path}); ' for path, _, _ in (result.scalars() if result else []))
    return f"{prototype};", definition, f'static void call_{name}(void) {{ {call}puts(""); }}'


def write_library(seed, directory, count):
    """Writes generated.h, generated.c and driver.c."""
    rng = random.Random(seed)
    structs = []
    for n in range(12):
        structs.append(make_struct(rng, f"s{n}", [struct for struct in structs if struct.size <= 48]))
    names = [f"f{n}" for n in range(count)]
    prototypes, definitions, calls = zip(*(make_function(rng, name, SCALARS + structs) for name in names), strict=True)
    files = {
        "generated.h": [*(struct.definition for struct in structs), "extern long observed;", *prototypes],
        "generated.c": [
            '#include <alloca.h>\n#include <string.h>\n#include "generated.h"\n#include "secret.h"\nlong observed;',
            "INTERNAL long descend(long n) { volatile long live = n; LEAK(64); return n ? descend(n - 1) + live : 0; }",
            *definitions,
        ],
        "driver.c": [
            '#include "generated.h"\n#include "residue.h"',
            *calls,
            f"SCENARIO(calls) {{ {' '.join(f'call_{name}();' for name in names)} }}",
        ],
    }
    for name, lines in files.items():
        (directory / name).write_text("\n".join(lines) + "\n")
