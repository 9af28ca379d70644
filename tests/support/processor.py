"""What this processor has, and so which paths of the added code a test run takes natively."""

import re
from pathlib import Path

import pytest

# By the kernel's flag, which it shows only for a feature that it has also switched on.
PATHS = {"avx": "AVX", "avx512f": "AVX-512", "amx_tile": "AMX", "apx": "APX", "ospke": "protection keys"}
HAS_AVX = "avx" in Path("/proc/cpuinfo").read_text().split()
HAS_AVX512 = "avx512bw" in Path("/proc/cpuinfo").read_text().split()
HAS_KEYS = "ospke" in Path("/proc/cpuinfo").read_text().split()
NO_KEYS = "this processor has no protection keys"
needs_keys = pytest.mark.skipif(not HAS_KEYS, reason=NO_KEYS)


def excuses(reason):
    """Whether a test was skipped for the one thing that nobody can install."""
    return not HAS_KEYS and reason == f"Skipped: {NO_KEYS}"


def describe(cpuinfo=None):
    cpuinfo = cpuinfo or Path("/proc/cpuinfo").read_text()
    model, flags = (re.search(rf"^{key}\s*: (.*)", cpuinfo, re.MULTILINE)[1] for key in ("model name", "flags"))
    native = [name for flag, name in PATHS.items() if flag in flags.split()] or ["SSE2"]
    others = [name for name in ("SSE2", *PATHS.values()) if name not in native]
    return [
        f"processor paths taken natively, on {model}: {', '.join(native)}",
        f"processor paths taken only in an emulator, if at all: {', '.join(others)}",
    ]
