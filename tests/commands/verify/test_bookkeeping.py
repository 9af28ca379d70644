"""Each routine that keeps the hints and the trail is held to the contract that the proof takes in its place."""

import pytest
from support.breaks import break_emitter
from support.building import compile_library
from zeroize_analysis.elf.image import Image
from zeroize_patches.x86_64.wiping import callers, frames, hints, marks, trail
from zeroize_rewrite import VerificationError, rewrite
from zeroize_rewrite._core.manifest import read_manifest
from zeroize_rewrite._core.verify.bookkeeping import bookkeeping_runs
from zeroize_rewrite._core.verify.breach import BreachError
from zeroize_rewrite._core.verify.contracts import CONTRACTS

SETTLE = "settle.crossed:"
# Each lies on a path that takes a race, a full table or a rare address, and so escapes emulation.
BREAKS = {
    "lost register": (hints, "routines", SETTLE, f"{SETTLE}\nxor r9d, r9d", "changes r9"),
    "swapped registers": (trail, "routines", r"pop r8(\s.*\s)pop rdi", r"pop rdi\1pop r8", "changes r"),
    "vector register": (hints, "routines", SETTLE, f"{SETTLE}\nxorps xmm0, xmm0", "no model"),
    "deeper stack": (hints, "routines", "settle.climb:", "push rax\npop rax\nsettle.climb:", "stack that it may use"),
    "caller's stack": (hints, "routines", SETTLE, f"{SETTLE}\nmov qword ptr [rsp + 16], rdx", "stack that it may use"),
    "caller's frame": (frames, "claim", r"\[rbp - 16\], rax(\s*count_call)", r"[rbp - 24], rax\1", "may write outside"),
    "unpopped word": (frames, "without_frame", "ret 8", "ret", "return to its caller"),
    "hint past the table": (hints, "routines", r"jae @settle.granule", "", "outside its tables"),
    "hint before the table": (hints, "routines", "jb @extend.done(\\s*call)", r"\1", "outside its tables"),
    "leaf past the table": (trail, "routines", "cmp esi, 1024", "cmp esi, 1025", "outside its tables"),
    "word past the leaf": (trail, "routines", "and eax, 16256", "and eax, 32640", "outside its tables"),
    "variable": (trail, "routines", r"\[rdx - 56\], 1", "[rdx - 72], 1", "outside its tables"),
    "secret in a table": (trail, "routines", r"rax\], rdi", "rax], rbx", "off the stack"),
    "branch on a secret": (callers, "is_in_frameless", "cmp rax, rcx", "cmp rax, rbx", "function's data"),
    "branch on the caller's flags": (marks, "mark", r"(call @settle)", r"je @find_floor.none\n\1", "a branch depends"),
    "address from a secret": (hints, "routines", r"rdx \+ rax\*8", "rdx + rbx*8", "an address depends"),
    "secret left in a result": (marks, "mark", "find_floor.none:", "find_floor.none:\nmov rax, rbx", "stay secret"),
    "spin": (trail, "routines", r"cmp rax, r8\nje @take_leaf.found", "jmp @take_leaf.look", "may not end"),
    "step that wraps": (trail, "routines", r"jb @follow_trail.done(\s*test)", r"\1", "may not end"),
    "loop that turns round": (hints, "routines", "jmp @settle.descend", "jmp @settle.climb", "may not end"),
    "system call": (hints, "routines", SETTLE, f"{SETTLE}\nsyscall", "no model"),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = tmp_path_factory.mktemp("bookkeeping") / "f.c"
    source.write_text("int f(int a) { volatile char b[900]; b[0] = a; return b[899]; }")
    return compile_library(source, source.with_name("libf.so"))


@pytest.mark.parametrize("name", BREAKS)
def test_a_routine_that_breaks_its_contract_is_rejected(library, monkeypatch, tmp_path, without_real_code, name):
    *change, complaint = BREAKS[name]
    break_emitter(monkeypatch, *change)
    with pytest.raises(VerificationError, match=f"the routine .*{complaint}"):
        rewrite(library, tmp_path / "out.so")


@pytest.mark.parametrize("name", [name for name, contract in CONTRACTS.items() if contract.stack])
def test_no_contract_allows_more_stack_than_is_used(workshop, harden, monkeypatch, name):
    image = Image(harden(workshop.library("small")).path.read_bytes())
    monkeypatch.setitem(CONTRACTS, name, CONTRACTS[name]._replace(stack=CONTRACTS[name].stack - 8))
    with pytest.raises(BreachError, match="stack that it may use"):
        dict(bookkeeping_runs(image, read_manifest(image)))[f"the routine {name}"]()
