"""python -m tools.known_answers [NAME...]: hardens each program in two ways, and asks it on each kind of processor."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tools.arguments import one_of
from tools.cache import cached, fingerprint, run
from tools.harden import harden
from tools.libraries import LibrarySet
from tools.markdown import table

from .questions import Question, questions

_HERE = Path(__file__).parent
_HANG_SECONDS = 600
_OPTIONS = {"default": (), "--every-function": ("--every-function",)}

# Bits of cpuid, as OPENSSL_ia32cap lays them out: edx and ecx of leaf 1, then ebx and ecx of leaf 7.
_FEATURES = {
    "VAES": (0, 1 << 41 | 1 << 42),
    "IFMA": (0, 1 << 21),
    "AVX-512": (0, 1 << 16 | 1 << 17 | 1 << 30 | 1 << 31),
    "SHA": (0, 1 << 29),
    "ADX": (0, 1 << 19),
    "AVX2": (0, 1 << 3 | 1 << 5 | 1 << 8),
    "AVX": (1 << 54 | 1 << 60, 0),
    "AES-NI": (1 << 33 | 1 << 57, 0),
    "SSSE3": (1 << 41 | 1 << 51, 0),
}


def _masked_in_turn() -> dict[str, Sequence[str]]:
    """Each processor also lacks what those before it lack."""
    launchers: dict[str, Sequence[str]] = {"native": ()}
    first = second = 0
    for name, (of_leaf_1, of_leaf_7) in _FEATURES.items():
        first, second = first | of_leaf_1, second | of_leaf_7
        launchers[f"without {name}"] = ("env", f"OPENSSL_ia32cap=~{first:#x}:~{second:#x}")
    return launchers


# ring has no such variable, so qemu stands in for older processors.
_EMULATED = {"native": ()} | {
    model: ("qemu-x86_64", "-cpu", model)
    for model in ("Broadwell", "Haswell", "SandyBridge", "Westmere", "Penryn", "qemu64")
}


class Subject(NamedTuple):
    build: Callable[[], Path]
    launchers: Mapping[str, Sequence[str]]  # by processor: what goes before the program on the command line


def _rust(feature: str) -> Path:
    crate = _HERE / "rust"

    def fill(folder: Path) -> None:
        shutil.copytree(crate, folder, dirs_exist_ok=True)
        run("cargo", "build", "--release", "--locked", "--features", feature, "--target-dir", folder, cwd=folder)
        run("strip", folder / "release/answers", "-o", folder / "answers")

    return cached(f"build/{feature}-{fingerprint([crate / 'Cargo.lock', crate / 'src/main.rs'])}", fill) / "answers"


def _openssl() -> Path:
    def fill(folder: Path) -> None:
        run("gcc", "-O2", "-s", _HERE / "answers.c", "-l:libcrypto.a", "-o", folder / "answers")

    return cached(f"build/openssl-{fingerprint([_HERE / 'answers.c'])}", fill) / "answers"


SUBJECTS = {
    "ring": Subject(partial(_rust, "ring"), _EMULATED),
    "aws-lc": Subject(partial(_rust, "aws-lc-rs"), _masked_in_turn()),
    "openssl": Subject(_openssl, _masked_in_turn()),
}


def wrong_answers(command: Sequence[str | Path], asked: Sequence[Question]) -> list[str]:
    """The algorithms that it answers wrongly, or the one at which it ends."""
    text = "".join(f"{question}\n" for question in asked)
    answers = subprocess.run(command, input=text, capture_output=True, text=True, timeout=_HANG_SECONDS).stdout.split()
    wrong = [each for each, answer in zip(asked, answers, strict=False) if not each.is_right(bytes.fromhex(answer))]
    return sorted({question.algorithm for question in (*wrong, *asked[len(answers) :][:1])})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", type=one_of(SUBJECTS), help=", ".join(SUBJECTS))
    asked, rows = [*questions()], []
    for name in parser.parse_args().names or SUBJECTS:
        stock, launchers = SUBJECTS[name].build(), SUBJECTS[name].launchers
        copies = [harden(LibrarySet((stock,), stock.parent), options).library.files[0] for options in _OPTIONS.values()]
        for processor, launcher in launchers.items():
            results = (wrong_answers([*launcher, program], asked) for program in (stock, *copies))
            rows.append([name, processor, *(", ".join(wrong) or "right" for wrong in results)])
    print(table(["program", "processor", "stock", *_OPTIONS], rows))
    return int(any(cell != "right" for row in rows for cell in row[2:]))


if __name__ == "__main__":
    sys.exit(main())
