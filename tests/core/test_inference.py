"""What the code alone shows about results and arguments, scored against the libraries' own headers."""

import re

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


def may_read_stack_arguments(library, name, copied=0):
    """Past the `copied` bytes, by objdump. A build may leave a declared argument unused, and then none is lost."""
    listing = tool("objdump", "-Mintel", "--no-show-raw-insn", f"--disassemble={name}", library)
    # Later pushes only make an offset look higher than it is.
    prologue = re.search(r"(?s)(.*?)sub +rsp,(0x\w+)", listing)
    frame = 8 * prologue[1].count("\tpush ") + int(prologue[2], 16) if prologue else 0
    rest = re.sub(r"(sub|add) +rsp,0x\w+", "", listing)
    beyond = any(int(offset, 16) >= frame + 8 + copied for offset in re.findall(r"\[rsp\+(0x\w+)\]", rest))
    other_uses = re.search(r"rsp(?!(\+0x\w+)?\])", rest)
    jumps_out = any(not target.startswith(f"<{name}") for target in re.findall(r"\tj\w+ +(?:\w+ )?(\S+)", listing))
    return beyond or bool(other_uses) or jumps_out


def test_the_oracle_sees_a_stack_argument():
    assert may_read_stack_arguments(INSTALLED["libsodium"].path, "crypto_aead_chacha20poly1305_encrypt")
    assert may_read_stack_arguments(INSTALLED["libsodium"].path, "crypto_aead_chacha20poly1305_encrypt", copied=16)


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
