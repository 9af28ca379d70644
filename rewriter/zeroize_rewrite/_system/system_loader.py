"""Where this machine's glibc loader looks for libraries: its folders, the processor's subfolders, and ld.so.cache."""

import os
import re
import struct
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

LOADER = Path("/lib64/ld-linux-x86-64.so.2")
CACHE = Path("/etc/ld.so.cache")
MUSL_LOADER = "/lib/ld-musl-x86_64.so.1"  # which is also its C library
MUSL_FOLDERS = "/lib:/usr/local/lib:/usr/lib"
PART_OF_MUSL = re.compile(r"lib(c|pthread|rt|m|dl|util|xnet)\.")
# For a machine whose own C library is not glibc.
_USUAL_FOLDERS = ("/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", "/lib64", "/usr/lib64", "/lib", "/usr/lib")
_PLAIN, _LIB, _PLATFORM = "/dev/null/plain", "/dev/null/lib/", "/dev/null/platform/"  # can hold no library

_CACHE_MAGIC, _CACHE_HEADER = b"glibc-ld.so.cache1.1", 48
_CACHE_ENTRY = struct.Struct("<iIIIQ")  # flags, name, path, unused, hwcap
_FOR_X86_64 = 0x303
_IN_GLIBC_HWCAPS = 1 << 62
# Before 2.37 glibc also searched subfolders of these names, which the cache records as bits.
_LEGACY_BITS = {"x86_64": 1 << 1, "avx512_1": 1 << 2, "haswell": 1 << 50, "xeon_phi": 1 << 51, "tls": 1 << 63}


@dataclass(frozen=True)
class SystemLoader:
    subfolders: tuple[str, ...]  # tried in each folder, best first; the last is ""
    folders: tuple[str, ...]
    lib: str  # what $LIB stands for
    platform: str  # and $PLATFORM

    def cached(self, cache_file: Path = CACHE) -> dict[str, str]:
        """The path that the cache gives each name on this processor."""
        legacy = sum(bit for name, bit in _LEGACY_BITS.items() if name in self.subfolders)
        ranked = []
        for name, path, hwcap in _cache_entries(cache_file):
            subfolder = "/".join(path.split("/")[-3:-1])
            if hwcap & _IN_GLIBC_HWCAPS and subfolder in self.subfolders:
                ranked.append((self.subfolders.index(subfolder), name, path))
            elif not hwcap & ~legacy:
                ranked.append((len(self.subfolders), name, path))
        chosen: dict[str, str] = {}
        for _, name, path in sorted(ranked, key=lambda entry: entry[0]):
            chosen.setdefault(name, path)
        return chosen


PLAIN_LOADER = SystemLoader(("",), _USUAL_FOLDERS, "lib64", "x86_64")  # for one that cannot be asked


def system_loader() -> SystemLoader:
    return _ask_loader(os.environ.get("GLIBC_TUNABLES", ""))


@cache
def _ask_loader(tunables: str) -> SystemLoader:
    """The loader prints its search paths as it lists the system shell's libraries. It never sees a user's file."""
    folders = f"{_PLAIN}:{_LIB}$LIB:{_PLATFORM}$PLATFORM"
    environment = {"LD_DEBUG": "libs", "LD_LIBRARY_PATH": folders, "GLIBC_TUNABLES": tunables}
    printed = ""
    if LOADER.exists():
        command = [str(LOADER), "--inhibit-cache", "--list", "/bin/sh"]
        printed = os.fsdecode(subprocess.run(command, env=environment, capture_output=True, check=False).stderr)
    paths = {source: text.split(":") for text, source in re.findall(r"search path=(.*?)\t+\((.*)\)", printed)[::-1]}
    if "LD_LIBRARY_PATH" not in paths:
        return PLAIN_LOADER
    plain, lib, platform = (
        [path.removeprefix(start) for path in paths["LD_LIBRARY_PATH"] if path.startswith(start)]
        for start in (_PLAIN, _LIB, _PLATFORM)
    )
    # Each folder is listed after its subfolders.
    system = paths.get("system search path", [])[len(plain) - 1 :: len(plain)]
    subfolders = dict.fromkeys(path.lstrip("/") for path in plain)
    return SystemLoader(tuple(subfolders), tuple(system) or _USUAL_FOLDERS, lib[-1], platform[-1])


def _cache_entries(file: Path) -> Iterator[tuple[str, str, int]]:
    """A missing or damaged cache is treated as empty, as the loader treats it."""
    try:
        content = file.read_bytes()
        table = content[content.index(_CACHE_MAGIC) :]  # up to glibc 2.31, a table in an older format comes first
        (count,) = struct.unpack_from("<I", table, len(_CACHE_MAGIC))
        rows = _CACHE_ENTRY.iter_unpack(table[_CACHE_HEADER : _CACHE_HEADER + count * _CACHE_ENTRY.size])
        for flags, name_at, path_at, _, hwcap in rows:
            if flags == _FOR_X86_64:
                name, path = (os.fsdecode(table[at : table.index(0, at)]) for at in (name_at, path_at))
                yield name, path, hwcap
    except (OSError, ValueError, struct.error):
        return
