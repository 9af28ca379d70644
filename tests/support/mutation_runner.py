"""`python mutation_runner.py LIBRARY DIRECTORY START STOP` hardens damaged copies into DIRECTORY/outcomes.jsonl.

Each runs in a child of one warm process, under a cap on time and memory.
"""

import json
import os
import random
import resource
import signal
import sys
import traceback
from pathlib import Path

from elftools.elf.elffile import ELFFile
from zeroize_rewrite._cli import main

SECONDS = 120
EXTRA_ADDRESS_SPACE = 8 << 30  # Unicorn reserves 1 GiB for each emulator and touches little of it
RAISED = 70
EDGE_VALUES = (0, 1, 0x7F, 0xFF, 0xFFFF, 0x7FFFFFFF, 0xFFFFFFFF, 1 << 32, 1 << 47, (1 << 63) - 1, (1 << 64) - 1)


def regions(library):
    """Padding fills most of a small file, so mutations pick a structure first."""
    with library.open("rb") as file:
        elf = ELFFile(file)
        found = {
            "ELF header": (0, elf["e_ehsize"]),
            "program headers": (elf["e_phoff"], elf["e_phnum"] * elf["e_phentsize"]),
            "section headers": (elf["e_shoff"], elf["e_shnum"] * elf["e_shentsize"]),
        }
        sections = (section for section in elf.iter_sections() if section["sh_type"] != "SHT_NOBITS")
        found |= {
            section.name: (section["sh_offset"], section["sh_size"]) for section in sections if section["sh_size"]
        }
    return found


def mutate(image, places, seed):
    rng = random.Random(seed)
    image, changes = bytearray(image), []
    often = ["program headers", "section headers", ".dynamic", ".dynsym", ".rela.dyn", ".eh_frame", ".text"]
    for _ in range(rng.choice([1, 1, 2, 4, 8])):
        name = rng.choice([*places, *often * 3])
        start, size = places[name]
        width = rng.choice([1, 1, 2, 4, 8])
        at = start + rng.randrange(size) // width * width
        old = int.from_bytes(image[at : at + width], "little")
        flipped, nudged = old ^ 1 << rng.randrange(8 * width), old + rng.randint(-32, 32)
        new = rng.choice([flipped, nudged, rng.getrandbits(64), rng.choice(EDGE_VALUES)]) % (1 << 8 * width)
        image[at : at + width] = new.to_bytes(width, "little")
        changes.append(f"{name}+{at - start:#x}: {old:#x} -> {new:#x}")
    if rng.random() < 0.03:
        del image[rng.randrange(len(image)) :]
        changes.append(f"cut at {len(image):#x}")
    return image, changes


def harden_in_child(library, output, log):
    if child := os.fork():
        _, status, usage = os.wait4(child, 0)
        return os.waitstatus_to_exitcode(status), usage.ru_maxrss // 1024
    status = RAISED
    try:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + EXTRA_ADDRESS_SPACE
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(SECONDS)
        status = main([str(library), "-o", str(output)])
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def run_mutations(library, directory, seeds):
    image, places = library.read_bytes(), regions(library)
    # Everything that is imported on first use is then imported once.
    if main([str(library), "-o", str(directory / "intact.so")]) != 0:
        sys.exit("the intact library must harden")
    with (directory / "outcomes.jsonl").open("w") as outcomes:
        for seed in seeds:
            damaged, changes = mutate(image, places, seed)
            source, output, log = (directory / f"{seed}.{suffix}" for suffix in ("so", "out", "log"))
            source.write_bytes(damaged)
            sys.stdout.flush()
            status, peak_mib = harden_in_child(source, output, log)
            printed = log.read_text(errors="replace")
            outcome = {"file": str(source), "changes": changes, "status": status, "written": output.exists()}
            print(json.dumps(outcome | {"peak_mib": peak_mib, "printed": printed}), file=outcomes, flush=True)


if __name__ == "__main__":
    run_mutations(Path(sys.argv[1]), Path(sys.argv[2]), range(int(sys.argv[3]), int(sys.argv[4])))
