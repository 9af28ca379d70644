"""The proof holds for the added code under every option, and fails for code that is broken on purpose."""

import itertools
import random
import subprocess
import sys

import keystone
import pytest
import unicorn
from support.breaks import BREAKS, break_emitter, sample_for
from support.building import GCC, compile_library
from unicorn import x86_const
from zeroize_analysis.elf.image import Image
from zeroize_patches.x86_64 import processor
from zeroize_patches.x86_64.wiping import frames, marks, registers, signal_frames, trampolines, tripwire, wipe
from zeroize_patches.x86_64.wiping.trampolines import wipe_length
from zeroize_rewrite import Options, VerificationError, rewrite
from zeroize_rewrite._cli import main
from zeroize_rewrite._core.manifest import read_manifest
from zeroize_rewrite._core.verify.proof import terms
from zeroize_rewrite._core.verify.proof.code import AddedCode
from zeroize_rewrite._core.verify.proof.library import prove_library
from zeroize_rewrite._core.verify.proof.semantics import Semantics
from zeroize_rewrite._core.verify.proof.state import GENERAL, SymbolicState, secret_registers
from zeroize_rewrite._core.verify.proof.world import PROCESSORS

# It writes rsi, so that it cannot be taken for a function that must preserve it.
FIXED = (
    'int f(int a) { volatile char b[900]; b[0] = a; __asm__ volatile("xor %%esi, %%esi" ::: "rsi"); return b[899]; }'
)
# Each strategy, step and signal mode at least once. The slow suite has every combination.
OPTIONS = [
    {"strategy": "loop", "step": 64, "signals": "always"},
    {"strategy": "unrolled", "step": 8, "signals": "ignore"},
    {"strategy": "loop-fenced", "step": 16, "extra_stack": 6000},
    {"attacker": "speculative", "signals": "ignore", "clear": ("stack", "vector")},
]
MATRIX = [
    {"strategy": strategy, "step": step, "signals": signals, "attacker": attacker}
    for strategy, step, signals, attacker in itertools.product(
        ("auto", "unrolled", "loop", "loop-fenced"),
        (8, 16, 32, 64),
        ("detect", "always", "ignore"),
        ("sequential", "speculative"),
    )
    if (strategy, attacker) != ("loop", "speculative")
]
# docs/proof.md lists this code as not proved.
BEYOND_THE_PROOF = {
    "key left open",
    "no private stack",
    "frame that is not handed over",
    "mark that trusts no frame",
    "mark with no floor to read",
    *(name for name in BREAKS if name.startswith("unbelieved") and "wipe" not in name),
}
QUICK = {"hint outside its table"}
# Faults that show for few inputs or none that emulation tries.
SUBTLE = {
    "gap at one alignment": (wipe, "wipes", r"vmovdqu xmmword ptr \[rbp - 32\], xmm2", "", {}, "left dirty"),
    "loop that stops a round early": (wipe, "wipes", r"add rcx, \d+\n(\s*and rcx)", r"\1", {}, "left dirty"),
    "jump between rungs": (
        wipe,
        "wipes",
        "sub r9, rcx(\n.*\n.*\n\\s*notrack)",
        r"sub r9, rcx\ninc r9\1",
        {},
        "the proof fails",
    ),
    "branch on the result": (
        registers,
        "finish",
        "xor esi, esi",
        "cmp eax, 77\n.bytes 740190\nxor esi, esi",
        {},
        "a branch depends",
    ),
    "address from a secret": (
        registers,
        "finish",
        "xor esi, esi",
        "mov r8, qword ptr [rsi]\nxor esi, esi",
        {},
        "an address depends",
    ),
    "secret kept in a variable": (
        registers,
        "finish",
        "xor esi, esi",
        "mov dword ptr [rip + @margin], esi\nxor esi, esi",
        {},
        "off the stack",
    ),
    "write far above": (
        registers,
        "finish",
        "xor esi, esi",
        "xor esi, esi\nmov qword ptr [rbp + 4096], rsi",
        {},
        "outside the stated range",
    ),
    "shallow call misjudged": (processor, "detect", "cmovb eax, edi", "", {}, "after a signal"),
    "hole in the tripwire": (tripwire, "arm", r"r11 - 776\]", "r11 - 784]", {}, "depends on the function's data"),
    "margin left out": (signal_frames, "below_signals", "sub r11, rcx", "sub r11, 2800", {}, "after a signal"),
    "missed r31": (registers, "clear_apx", "d55531ff", "", {}, "r16 to r31"),
    "hint outside its table": (frames, "claim", "movzx esi, si", "", {}, "outside the table"),
    "mark that asks for too little": (marks, "mark", r"r11 - 9\]", "r11 - 25]", {}, "no enclosing call"),
    "mark that lowers too little": (
        marks,
        "mark",
        r"lea r11, \[rsp \+ 48\]",
        "lea r11, [rsp + 64]",
        {},
        "no enclosing",
    ),
    "hint of another table": (
        frames,
        "claim",
        "call @count_call",
        "add rdx, 8\ncall @count_call",
        {},
        "outside the table",
    ),
    "mark that looks up a secret": (marks, "mark", "call @is_in_f", "mov rcx, rbx\ncall @is_in_f", {}, "is given the"),
    "mark that stores another floor": (frames, "claim", r"(lock cmpxchg .*) r11", r"\1 rbp", {}, "store its floor"),
}


def prove(path):
    image = Image(path.read_bytes())
    return prove_library(image, read_manifest(image), wipe_length)


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    source = tmp_path_factory.mktemp("proof") / "fixed.c"
    source.write_text(FIXED)
    return compile_library(source, source.with_name("libfixed.so"))


@pytest.fixture
def unchecked(monkeypatch, tmp_path, without_real_code):
    """Hardens without the emulation, which would refuse most broken code first."""
    monkeypatch.setattr("zeroize_rewrite._core.pipeline.check_hardened", lambda *arguments: 0)

    def harden(library, **options):
        rewrite(library, tmp_path / "out.so", Options(**options))
        return tmp_path / "out.so"

    return harden


@pytest.mark.parametrize("sample", ["depth", pytest.param("conventions", marks=pytest.mark.slow)])
def test_every_trampoline_of_a_sample_is_proved(workshop, unchecked, sample):
    path = unchecked(workshop.library(sample))
    proof, manifest = prove(path), read_manifest(Image(path.read_bytes()))
    assert proof.proved["trampolines"] == len(manifest.entries) > 0
    assert proof.proved["returns of frameless functions"] and proof.proved["sweeps after a call"]
    assert proof.proved["stubs"] + sum(n for kind, n in proof.not_proved.items() if kind.startswith("stubs")) == len(
        manifest.stubs
    )


@pytest.mark.slow
def test_it_holds_without_trust_in_hints(workshop, unchecked):
    proved = [prove(unchecked(workshop.library("depth"), distrust_hints=each)).proved for each in (False, True)]
    assert proved[0] == proved[1]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_holds_under_other_options(fixed, unchecked, options):
    assert prove(unchecked(fixed, **options)).proved == {"trampolines": 1}


@pytest.mark.slow
@pytest.mark.parametrize("options", MATRIX, ids=str)
def test_it_holds_under_every_combination(workshop, unchecked, options):
    assert prove(unchecked(workshop.library("depth"), **options)).proved["trampolines"]


def needs_more_than_one_function(name):
    return sample_for(name) != "small" or "hint" in name or "stub" in name


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if needs_more_than_one_function(name) and name not in QUICK else [])
        for name in BREAKS | SUBTLE
        if name not in BEYOND_THE_PROOF
    ],
)
def test_broken_code_is_rejected(workshop, fixed, unchecked, monkeypatch, name):
    *change, options, complaint = (BREAKS | SUBTLE)[name]
    break_emitter(monkeypatch, *change)
    library = workshop.library(sample_for(name) if name in BREAKS else "small")
    path = unchecked(library if needs_more_than_one_function(name) else fixed, **options)
    with pytest.raises(VerificationError, match=complaint if name in SUBTLE else "the proof fails"):
        prove(path)


@pytest.mark.parametrize("offsets", [(8, 840, 1664, 2480), (8, 832, 1656, 2304)], ids=["gap", "too high"])
def test_a_sparse_tripwire_that_a_signal_can_miss_is_rejected(fixed, unchecked, monkeypatch, offsets):
    monkeypatch.setattr(tripwire, "SPARSE_OFFSETS", offsets)
    with pytest.raises(VerificationError, match="after a signal"):
        prove(unchecked(fixed))


def test_a_wipe_that_is_shorter_than_the_manifest_says_is_rejected(fixed, unchecked, monkeypatch):
    """The proof is told the same wrong length, as it would be if the emitter's own formula were wrong."""
    monkeypatch.setattr(trampolines, "wipe_length", lambda entry: 256)
    image = Image(unchecked(fixed).read_bytes())
    with pytest.raises(VerificationError, match="less than its reserve"):
        prove_library(image, read_manifest(image), trampolines.wipe_length)


def test_verify_says_what_is_proved_and_what_is_not(fixed, unchecked, capsys):
    assert main(["verify", str(fixed), str(unchecked(fixed))]) == 0
    assert "trampolines (1)" in capsys.readouterr().out
    proof = prove(unchecked(fixed, isolate=True))
    assert (proof.proved, proof.not_proved) == ({}, {"isolated trampolines": 1, "landing pads for exceptions": 1})


def test_the_proof_loads_no_emitter():
    script = "import sys, zeroize_rewrite._core.verify.proof.library; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    emitters = tuple(f"zeroize_patches.x86_64.{name}" for name in ("wiping", "processor", "memory", "assembler"))
    assert "z3" in loaded and not [name for name in loaded if name.startswith(emitters)]


class OneInstruction:
    """Takes the place of an image."""

    def __init__(self, content):
        self.content, self.address, self.file_size, self.size = content, 0, len(content), len(content)

    def load_at(self, address):
        return self

    def read(self, address, size):
        return self.content


FORMS = [
    *(f"{name} {operands}" for name in ("add", "sub", "cmp", "mov") for operands in ("rax, rcx", "eax, ecx", "al, cl")),
    *(f"{name} {operands}" for name in ("and", "or", "xor", "test") for operands in ("rax, -64", "eax, 0x7ff")),
    *("neg rax", "not eax", "shr eax, 11", "shl rax, 3", "imul eax, ecx, 9", "bt eax, 19", "xchg rax, rcx"),
    *("movzx eax, cx", "movsx eax, cl", "lea rax, [rcx + rax*8 - 0x20]", "lea eax, [rcx - 0x70]", "xor eax, eax"),
]
CONDITIONS = ("b", "ae", "e", "ne", "be", "a", "l", "ge", "le", "g", "s", "ns")


@pytest.mark.parametrize("form", FORMS)
def test_the_model_of_an_instruction_agrees_with_unicorn(form):
    """With unknowns that facts pin down, so that it is the symbolic reasoning that is compared."""
    assemble = keystone.Ks(keystone.KS_ARCH_X86, keystone.KS_MODE_64).asm
    image, chance = OneInstruction(bytes(assemble(form)[0])), random.Random(form)
    tests = b"".join(bytes(assemble(f"set{code} byte ptr [rbx + {n:#x}]")[0]) for n, code in enumerate(CONDITIONS))
    cpu = unicorn.Uc(unicorn.UC_ARCH_X86, unicorn.UC_MODE_64)
    cpu.mem_map(0, 8192)
    cpu.mem_write(0, image.content + tests)
    edges = [0, 1, 0x7F, 0x80, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1, chance.getrandbits(64)]
    for _ in range(4):
        values, semantics = (chance.choice(edges), chance.choice(edges)), Semantics(image, 0)
        state = SymbolicState(terms.shared_solver(), PROCESSORS[0], terms.ZERO, [], secret_registers("caller")[1])
        state.general = [state.fresh(False) for _ in GENERAL]
        state.assume(*map(terms.equal, state.general, values))
        cpu.reg_write_batch([*zip((x86_const.UC_X86_REG_RAX, x86_const.UC_X86_REG_RCX), values, strict=True)])
        cpu.reg_write(x86_const.UC_X86_REG_RBX, 4096)
        cpu.emu_start(0, len(image.content + tests))
        semantics.perform(state, AddedCode(image, 0).at(0))
        result = terms.Sum(cpu.reg_read(x86_const.UC_X86_REG_RAX))
        assert state.is_same(state.general[0], result) and not state.is_same(state.general[0], result + 1)
        known = {"unknown": (), "carry": CONDITIONS[:2], "add": CONDITIONS[:6]}.get(state.flags.operation, CONDITIONS)
        for code, holds in zip(known, cpu.mem_read(4096, len(known)), strict=True):
            condition = semantics.condition(state, code)
            assert state.proves(condition if holds else terms.negation(condition)), (code, values)


def test_a_step_of_rsp_that_equals_the_detours_own_is_proved(tmp_path):
    """OpenSSL's SHA-512 lowers rsp by just the red zone in each round."""
    loop = "push rbp; mov rbp, rsp; 1: lea rsp, [rsp - 128]; dec edi; jnz 1b; mov rsp, rbp; pop rbp; ret"
    (tmp_path / "step.S").write_text(f".intel_syntax noprefix; .globl f; .type f, @function; f: {loop}\n")
    stock = compile_library(tmp_path / "step.S", tmp_path / "libstep.so", GCC, "-nostdlib", "-Wl,-z,noexecstack")
    rewrite(stock, tmp_path / "out.so", Options(signals="ignore", returns="scalar"))
    assert prove(tmp_path / "out.so").proved["writes to rsp"] == 2
