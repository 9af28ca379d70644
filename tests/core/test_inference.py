"""What the code alone shows about results and arguments, scored against the libraries' own headers."""

import re
from functools import cache

import pytest
from support.building import tool
from support.installed import INSTALLED
from zeroize_patches.specs import WrapStrategy
from zeroize_rewrite import Options
from zeroize_rewrite._core.knowledge import library as knowledge
from zeroize_rewrite._core.plan.analysed import analyse_library
from zeroize_rewrite._core.plan.depths import find_depths
from zeroize_rewrite._core.plan.entries import plan_entries
from zeroize_rewrite._system.locate import read_library

# For each library, a bound just under the number of its exports that have a prototype and a trampoline.
QUICK = {"libsodium": 300, "nettle": 400, "mbedcrypto": 625, "libgcrypt": 210}
SLOW = {"libcrypto": 4900, "wolfssl": 2900, "mbedtls": 200, "mbedx509": 75}


@cache
def unwind_rows(library):
    """By readelf: each function's end and its rows, which give the caller's rsp from an address on, by its start."""
    records = tool("readelf", "--debug-dump=frames-interp", library).split("\n\n")
    found = {}
    for record in records:
        if extent := re.search(r"FDE .* pc=(\w+)\.\.(\w+)", record):
            start, end = (int(each, 16) for each in extent.groups())
            rows = [(int(at, 16), rule) for at, rule in re.findall(r"(?m)^(\w{16}) (\S+)", record)]
            found[start] = end, rows or [(start, "rsp+8")]
    return found


def may_read_stack_arguments(library, name, copied=0):
    """Past the `copied` bytes, by objdump. A build may leave a declared argument unused, and then none is lost."""
    address = re.search(rf"(?m)^(\w+) . {name}(@.*)?$", tool("nm", "--dynamic", "--defined-only", library))[1]
    return may_read_from(library, int(address, 16), copied, set())


def may_read_from(library, start, copied, seen):
    """Whatever is not plainly an access below that limit, or the address of a local variable, counts as a read."""
    if start not in unwind_rows(library):
        return True
    end, rows = unwind_rows(library)[start]
    if not all(rule.startswith("rsp+") for _, rule in rows):
        return True
    seen.add(start)
    limits = f"--start-address={start}", f"--stop-address={end}"
    listing = tool("objdump", "-d", "-Mintel", "--no-show-raw-insn", *limits, library)
    for at, text in re.findall(r"(?m)^ *(\w+):\t(.*)", listing):
        frame = int([rule for row, rule in rows if row <= int(at, 16)][-1].removeprefix("rsp+"))
        if operand := re.search(r"\[rsp(\+0x\w+)?\]", text):
            if int(operand[1] or "0", 16) >= (frame - 8 if text.startswith("lea") else frame + copied):
                return True
        elif "rsp" in text and not re.fullmatch(
            r"(sub|add) +rsp,0x\w+" + (r"|mov +r\w+,rsp" if frame > 8 else ""), text
        ):
            return True
        if jump := re.match(r"(?:notrack |bnd )?j\w+ +(?:(\w+) <)?", text):
            target = int(jump[1] or "0", 16)
            if not start <= target < end and target not in seen and may_read_from(library, target, copied, seen):
                return True
    return False


def test_the_oracle_sees_a_stack_argument():
    assert may_read_stack_arguments(INSTALLED["libsodium"].path, "crypto_aead_chacha20poly1305_encrypt")
    assert may_read_stack_arguments(INSTALLED["libsodium"].path, "crypto_aead_chacha20poly1305_encrypt", copied=16)
    assert not may_read_stack_arguments(INSTALLED["libsodium"].path, "sodium_memcmp")


@pytest.mark.slow
def test_the_oracle_tells_the_last_argument_that_is_read():
    """It has eight on the stack, ignores the last, and pushes more while it reads the others."""
    reads = [may_read_stack_arguments(INSTALLED["wolfssl"].path, "wc_EncryptPKCS8Key", copied) for copied in (48, 56)]
    assert reads == [True, False]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_no_result_is_cleared_and_no_argument_lost(name, monkeypatch):
    monkeypatch.setattr(knowledge, "find_profile", lambda *_: None)
    monkeypatch.setattr(knowledge, "read_dwarf", lambda _: {})
    monkeypatch.setattr(knowledge, "useful_headers", lambda *_: None)
    library, prototypes = INSTALLED[name].path, INSTALLED[name].prototypes()
    studied = analyse_library(library, read_library(library), Options())
    exports = [entry for entry in plan_entries(studied, find_depths(studied)) if entry.address in studied.exports]
    scored, cleared, lost = 0, [], []
    for entry in (entry for entry in exports if entry.spec):
        for declared in filter(None, map(prototypes.get, entry.names)):
            scored += 1
            kept, copied = entry.spec.clearing.results, None if entry.spec.is_frameless else entry.spec.copied
            if any(getattr(kept, at) < getattr(declared.results, at) for at in ("rax", "rdx", "xmm0", "xmm1", "x87")):
                cleared.append(entry.names[0])
            # A forwarding frame is taken down before a jump to code that might read more.
            if (
                copied is not None
                and entry.spec.strategy is not WrapStrategy.FORWARDING_FRAME
                and (declared.variadic or copied < (declared.stack_bytes or 0))
            ):
                lost.append((entry.names[0], copied))
    print(f"\n{name}: {scored} scored, {sum(bool(entry.kept) for entry in exports) / len(exports):.0%} keep a register")
    assert scored >= (QUICK | SLOW)[name]
    assert cleared == []
    assert [name for name, copied in lost if may_read_stack_arguments(library, name, copied)] == []
