"""`verify` on the real code of samples and of libsodium."""

import ctypes
import itertools
import mmap
import random
import re

import capstone
import keystone
import pytest
import unicorn
from support.building import GCC, Toolchain, compile_library, sample_file
from support.installed import INSTALLED
from zeroize_analysis.elf.image import Image
from zeroize_rewrite import InputError, Options, VerificationError, rewrite, verify
from zeroize_rewrite._cli import main
from zeroize_rewrite._core.emulate.calls import Buffer, TrialCall
from zeroize_rewrite._core.emulate.instructions import is_trusted
from zeroize_rewrite._core.emulate.machine import Library, Machine

SODIUM = INSTALLED["libsodium"].path
COUNTS = ("", ", 0x1", ", 0x11", ", 0x9b")
RETURNING = {
    "uses_the_runtime",
    "deep",
    "deep_in_recursion",
    "deep_below_a_mark",
    "deep_for_one_key",
    "eighth",
    "halved",
    "extended",
    "own_address",
    "copies_padding",
}


@pytest.fixture(autouse=True)
def without_other_checks(monkeypatch, without_real_code):
    """They have tests of their own, and would catch some faults before the check that is tested here."""
    monkeypatch.setattr("zeroize_rewrite._commands.verify.run.prove_library", lambda *arguments: None)


@pytest.fixture
def stock(workshop):
    return workshop.library("emulated")


def with_policy(stock, folder, text):
    policy = folder / "policy.toml"
    policy.write_text(f"version = 1\n{text}")
    rewrite(stock, folder / stock.name, Options(policies=[policy]))
    return folder / stock.name


@pytest.mark.parametrize(
    ("toolchain", "options"),
    [
        (GCC, {}),
        (Toolchain(flags="-O2 -mtls-dialect=gnu2 -fno-plt"), {"attacker": "speculative"}),
        (Toolchain(flags="-O0 -ftls-model=initial-exec -fstack-protector-all"), {"signals": "always"}),
        (GCC, {"isolate": True, "wipe_heap": True, "returns": "scalar", "skip": ["halved", "extended"]}),
    ],
    ids=["default", "descriptors", "unoptimised", "isolated"],
)
def test_generated_calls_run_or_say_why_not(workshop, harden, toolchain, options):
    stock = workshop.library("emulated", toolchain)
    hardened = harden(stock, **options)
    assert hardened.report.entry("deep").isolated or not options.get("isolate")
    result = verify(stock, hardened.path)
    exports = [body for body in result.bodies if body.kind == "export"]
    assert {body.name for body in exports if body.calls} == RETURNING - {*options.get("skip", ())}
    assert {body.name: body.not_checked for body in exports if body.not_checked} == {
        "three_operands": "uses `vpxor`, which is not modelled",
        "mask_register": "uses `kxorw`, which is not modelled",
        "spins": "runs too long",
        "unknown_import": "calls strtoul, which is not modelled",
    }
    assert result.body("deep").stock_left_residue
    assert 6000 <= result.body("deep").depth <= 6200
    assert not result.notes


@pytest.mark.parametrize(
    ("function", "depth", "message"),
    [
        ("deep", 512, r"deep: it uses 60\d\d bytes of stack, more than its bound of 512"),
        ("deep", 5900, "more than its bound of 5900"),  # so little that the signal margin hides it
        ("deep_in_recursion", 4096, "deep_in_recursion: it (uses|leaves)"),
    ],
)
def test_a_depth_that_is_too_small_fails(stock, tmp_path, capsys, function, depth, message):
    hardened = with_policy(stock, tmp_path, f'[[function]]\nmatch = "{function}"\ndepth = {depth}')
    with pytest.raises(VerificationError, match=message):
        verify(stock, hardened, only=[function])
    assert main(["verify", str(stock), str(hardened), "--only", function]) == 3


def test_residue_below_a_tracked_call_fails(workshop, tmp_path):
    stock = workshop.library("emulated", Toolchain(stripped=False))
    hardened = with_policy(stock, tmp_path, '[[function]]\nmatch = "deeper*"\ndepth = 64')
    with pytest.raises(VerificationError, match=r"deep_below_a_mark: it leaves \d+ bytes on the stack"):
        verify(stock, hardened, only=["deep_below_a_mark"])


def test_a_given_call_reaches_what_a_generated_one_does_not(stock, tmp_path):
    hardened = with_policy(
        stock,
        tmp_path,
        '[[function]]\nmatch = "deep_for_one_key"\ndepth = 512\n'
        '[[call]]\nfunction = "deep_for_one_key"\narguments = [{ size = 8 }, 0x5151]',
    )
    assert verify(stock, hardened, only=["deep_for_one_key"]).bodies[0].calls
    with pytest.raises(VerificationError, match=r"bound of 512, when called with \(<8 bytes: random>, 20817\)"):
        verify(stock, hardened, only=["deep_for_one_key"], policies=[tmp_path / "policy.toml"])


def test_a_header_shows_that_a_result_was_cut(stock, tmp_path):
    hardened = with_policy(stock, tmp_path, '[[function]]\nmatch = "uses_the_runtime"\nreturns = "int"')
    header = tmp_path / "emulated.h"
    header.write_text("long uses_the_runtime(char *out, unsigned long size);")
    with pytest.raises(VerificationError, match="uses_the_runtime: the result in rax differs"):
        verify(stock, hardened, only=["uses_the_runtime"], headers=[header])


def test_a_changed_output_buffer_fails(workshop, harden, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "zeroize_rewrite._core.verify.trampolines.account_for_bytes", lambda *_: None
    )  # it would see it first
    stock = workshop.library("timing")
    data = harden(stock).path.read_bytes()
    table = bytes([1, 2, 3]) + bytes(253)
    assert data.count(table) == 1
    (tmp_path / stock.name).write_bytes(data.replace(table, b"\7" * 256))
    with pytest.raises(VerificationError, match="secret_index: argument 1 differs"):
        verify(stock, tmp_path / stock.name, only=["secret_index"])


def test_a_system_call_does_not_reach_the_host(tmp_path):
    victim = tmp_path / "victim"
    victim.touch()
    stock = compile_library(sample_file("emulated.c"), tmp_path / "libemulated.so", GCC, f'-DVICTIM="{victim}"')
    hardened = rewrite(stock, tmp_path / "hardened.so", Options(only=["removes_a_file"])).output.path
    assert verify(stock, hardened).body("removes_a_file").not_checked == "makes system call 87, which is not modelled"
    assert victim.exists()


def test_what_the_time_limit_cuts_off_is_not_counted(stock, harden, capsys):
    assert main(["verify", str(stock), str(harden(stock).path), "--time-limit", "1e-12"]) == 0
    output = capsys.readouterr().out
    assert "real code: 0 of 14 wrapped exports" in output
    assert "was not run in full within the time limit" in output


def test_mistakes_are_named(stock, harden, workshop, tmp_path):
    hardened, policy = harden(stock).path, tmp_path / "policy.toml"
    policy.write_text('version = 1\n[[call]]\nfunction = "halve"')
    for keywords, message in [
        ({"only": ["eigth"]}, "did you mean 'eighth'"),
        ({"policies": [policy]}, "did you mean 'halved'"),
        ({"time_limit": float("nan")}, "above zero"),
    ]:
        with pytest.raises(InputError, match=message):
            verify(stock, hardened, **keywords)
    with pytest.raises(InputError, match="made from another file"):
        verify(workshop.library("timing"), hardened)


def test_libsodium_runs_but_for_the_exports_that_made_up_arguments_stop(harden):
    exports = [body for body in verify(SODIUM, harden(SODIUM).path, time_limit=3600).bodies if body.kind == "export"]
    assert len(exports) == 313
    too_long = [f"crypto_pwhash_scryptsalsa208sha256{ending}" for ending in ("", "_ll", "_str")]
    aborting = ["sodium_bin2base64", "sodium_bin2hex", "sodium_misuse"]
    aborting += [f"sodium_mprotect_{access}" for access in ("noaccess", "readonly", "readwrite")]
    expected = dict.fromkeys(too_long, "runs too long") | dict.fromkeys(aborting, "aborts")
    assert {body.name: body.not_checked for body in exports if not body.calls} == expected
    features = ("aesni", "avx", "avx2", "avx512f", "neon", "pclmul", "rdrand", "sse2", "sse3", "sse41", "ssse3")
    clean = {"randombytes_set_implementation", "sodium_base64_encoded_len", "sodium_free"}
    clean |= {f"sodium_runtime_has_{feature}" for feature in features}
    assert {body.name for body in exports if body.calls and not body.stock_left_residue} == clean


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("crypto_stream_chacha20_xor", (Buffer(600), Buffer(600), 600, Buffer(8), Buffer(32))),
        ("crypto_onetimeauth_poly1305", (Buffer(16), Buffer(200), 200, Buffer(32))),
        ("crypto_generichash", (Buffer(32), 32, Buffer(200), 200, Buffer(32), 32)),
        ("crypto_scalarmult_curve25519", (Buffer(32), Buffer(32), Buffer(32))),
        (
            "crypto_aead_aes256gcm_encrypt",
            (Buffer(316), Buffer(8), Buffer(300), 300, Buffer(20), 20, 0, Buffer(12), Buffer(32)),
        ),
    ],
)
def test_the_emulator_computes_what_the_processor_does(name, arguments):
    image, native = Image(SODIUM.read_bytes()), ctypes.CDLL(SODIUM)
    addresses = {symbol.name: symbol.value for _, symbol in image.exports}
    library = Library(image, [symbol.name for symbol in image.symbols], 1 << 18, {}, image.end)
    machine = Machine(library, traces_accesses=True)
    assert machine.run(addresses[name], TrialCall(arguments, (addresses["sodium_init"],), 10**9)).stop is None
    values = [
        ctypes.create_string_buffer(each.content(n, 0), each.size) if isinstance(each, Buffer) else ctypes.c_long(each)
        for n, each in enumerate(arguments)
    ]
    assert native.sodium_init() >= 0 and native[name](*values) == 0
    assert machine.aftermath().memory["argument 1"][: arguments[0].size] == values[0].raw != arguments[0].content(0, 0)


def test_trusted_vector_instructions_give_what_the_processor_gives():
    assembler, reader = (
        keystone.Ks(keystone.KS_ARCH_X86, keystone.KS_MODE_64),
        capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    )
    names = sorted({reader.insn_name(number) for number in range(1, capstone.x86.X86_INS_ENDING)} - {"cmpsd"})
    forms = [f"{pair}{count}" for pair in ("xmm1, xmm2", "xmm1, xmm1", "rax, xmm1", "xmm1, rax") for count in COUNTS]
    forms += [f"xmm1{count}" for count in COUNTS[1:]]
    cpu, pages = unicorn.Uc(unicorn.UC_ARCH_X86, unicorn.UC_MODE_64), mmap.mmap(-1, 4096, prot=7)
    cpu.mem_map(0, 1 << 22)
    native = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
    enter = "movdqu xmm0, [rdi]; movdqu xmm1, [rdi + 0x10]; movdqu xmm2, [rdi + 0x20]; mov rax, [rdi + 0x30]"
    leave = "movdqu [rdi + 0x10], xmm1; mov [rdi + 0x30], rax"
    chance, address, tried, wrong = random.Random(1), 4096, set(), set()
    for name, form in itertools.product(filter(is_trusted, names), forms):
        try:
            code = bytes(assembler.asm(f"{enter}; {name} {form}; {leave}; ret")[0])
        except keystone.KsError:
            continue
        tried.add(name)
        pages[: len(code)], address = code, address + 64
        cpu.mem_write(address, code)
        for round in range(12):
            # No NaN: Unicorn and the processor choose differently between two of them.
            edges = [0, 0, 1, 7, 0x80, 0x3E] if re.search(r"[sp][sd]($|2)", name) else [0, 0, 1, 0x7F, 0x80, 0xFF]
            values = bytes(chance.choice(edges) if round % 2 else chance.randrange(0x7F) for _ in range(64))
            buffer = ctypes.create_string_buffer(values, 64)
            native(buffer)
            cpu.mem_write(0, values)
            cpu.emu_start(address, address + len(code) - 1)
            if cpu.mem_read(0, 64) != buffer.raw:
                wrong.add(f"{name} {form}")
    assert len(tried) > 190 and not sorted(wrong)
