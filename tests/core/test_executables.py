"""Programs with crypto of their own: each kind of file, each way into the boundary, and what is refused."""

import subprocess

import pytest
from support.building import GCC, sample_file, tool
from support.process_memory import secrets_left
from zeroize_analysis.elf.image import Image
from zeroize_patches.x86_64.wiping import partial
from zeroize_rewrite import InputError, Options, VerificationError, rewrite, verify
from zeroize_rewrite._cli import main
from zeroize_rewrite._core.manifest import read_manifest

CIPHER_WAYS = ["direct", "pointer", "thread"]
OWN_WAYS = [
    "registers",
    "many",
    "variadic",
    "real",
    "callback",
    "extended",
    "pair",
    "computed",
    "recursive",
    "switch",
    "copies",
]
OWN = ["own_*"]
PIE, FIXED, STATIC = "gcc -O2 -pie -fPIE", "gcc -O2 -no-pie -fno-pie", "gcc -O2 -static -fno-pie"
RARER_BUILDS = [
    "gcc -O2 -static-pie -fPIE",
    "gcc -O0 -no-pie -fno-pie",
    "gcc -Os -fcf-protection=full -fstack-protector-all",
    "gcc -O3 -flto -fno-plt -fstack-clash-protection -rdynamic",
    "gcc -O2 -fno-asynchronous-unwind-tables",
    "gcc -O2 -fuse-ld=gold -no-pie -fno-pie",
    "clang -O2 -fuse-ld=lld",
    "clang -O2 -no-pie -fno-pie -fuse-ld=mold",
    "musl-gcc -O2",
    "musl-gcc -O2 -static",
]


@pytest.fixture
def extra_options():
    """--isolate and --wipe-heap have their own test here, since a static program takes neither."""
    return {}


@pytest.fixture
def build(workshop):
    def build(command, *sources):
        def make(directory):
            paths = [sample_file(source) for source in sources or ("program.c", "chacha20.c")]
            tool(*command.split(), "-pthread", "-Wl,-z,now", *paths, "-o", directory / "program")
            return directory / "program"

        return workshop.once("program", (command, sources), make)

    return build


def left_by(program, ways):
    return [way for way in ways if secrets_left(program, way)]


@pytest.mark.parametrize(
    "command", [PIE, FIXED, STATIC, *(pytest.param(each, marks=pytest.mark.slow) for each in RARER_BUILDS)]
)
def test_each_way_in_leaves_no_key(build, harden, command):
    stock, ways = build(command), CIPHER_WAYS + OWN_WAYS
    assert {*ways} - {*left_by(stock, ways)} <= ({"thread"} if "musl" in command else set())  # musl unmaps the stack
    hardened = harden(stock, entries=OWN)
    assert [entry.name for entry in hardened.report.entries if entry.grade == "uncovered"] == []
    assert left_by(hardened.path, ways) == []


@pytest.mark.parametrize("command", [f"{PIE} -s", pytest.param(f"{FIXED} -s", marks=pytest.mark.slow)])
def test_a_stripped_program_is_known_by_its_constants_and_widened_to_the_callers(build, harden, command):
    hardened = harden(build(command))
    assert hardened.report.boundary.found_by == ["signs of ChaCha or Salsa"]
    assert left_by(hardened.path, CIPHER_WAYS) == []


def test_a_caller_finds_its_scratch_registers(build, harden, monkeypatch, tmp_path):
    stock = build(PIE)
    manifest = read_manifest(Image(harden(stock, entries=OWN).path.read_bytes()))
    assert {"r8", "r11", "xmm2"} <= {
        name for place in manifest.entry_patches if place.patch.saver for name in place.patch.saver.registers
    }
    monkeypatch.setattr("zeroize_rewrite._core.plan.plan.kept_for_callers", lambda *_: ())
    rewrite(stock, tmp_path / "without", Options(entries=["own_leaf"]))
    assert subprocess.run([tmp_path / "without", "registers"], input=b"").returncode not in (0, 1)


@pytest.mark.slow
def test_a_caller_finds_all_of_a_wide_register(build, harden):
    hardened = harden(build(f"{PIE} -mavx2 -mno-vzeroupper"), entries=["own_leaf"])
    manifest = read_manifest(Image(hardened.path.read_bytes()))
    assert any(
        name.startswith("ymm")
        for place in manifest.entry_patches
        if place.patch.saver
        for name in place.patch.saver.registers
    )
    assert left_by(hardened.path, ["registers"]) == []


def test_the_callers_settle_the_result_registers(build, harden):
    report = harden(build(PIE), entries=OWN).report
    for name in ("own_real", "own_pair", "own_many"):
        assert (report.entry(name).kind, report.entry(name).kept) == ("call", [])


def test_only_what_the_boundary_reaches_is_analysed(build, harden):
    boundary = harden(build(STATIC), entries=OWN).report.boundary
    assert boundary.functions <= boundary.analysed < 40 < 1000 < boundary.in_file


def test_in_a_large_library_only_the_crypto_is_the_boundary(build, monkeypatch, tmp_path):
    stock = build("gcc -O2 -shared -fPIC -Dmain=start -Wl,-soname,program")
    text = "int start(int, char **); int main(int count, char **words) { return start(count, words); }"
    tool("gcc", "-xc", "-", "-xnone", stock, "-o", tmp_path / "main", input=text)
    monkeypatch.setattr("zeroize_rewrite._core.knowledge.library.MOST_CODE_AS_A_WHOLE", 1000)
    report = rewrite(stock, tmp_path / "program")
    assert report.entry("chacha20_xor").kind == "export" and "own_many" not in {each.name for each in report.entries}
    for way in CIPHER_WAYS:
        left = [
            secrets_left(tmp_path / "main", way, env={"LD_LIBRARY_PATH": str(at)}) for at in (stock.parent, tmp_path)
        ]
        assert left[0] and not left[1]


@pytest.mark.parametrize("is_library", [False, True])
def test_a_loop_that_never_returns_wipes_before_it_waits(build, harden, workshop, is_library):
    if is_library:
        stock, options = workshop.library("server", GCC, "-DONLY_LIBRARY", "-Wl,-z,now"), {}
        program = build(f"gcc -DONLY_MAIN -Wl,--no-as-needed,-z,now {stock}", "server.c")
    else:
        stock, options = build(f"{PIE} -fno-inline", "server.c"), {"entries": ["serve"]}

    def left(path):
        return secrets_left(program if is_library else path, env={"LD_LIBRARY_PATH": str(path.parent)})

    assert left(stock) and left(harden(stock, **options).path) == 0
    assert left(harden(stock, **options, every_function=True).path) == 0


@pytest.mark.parametrize("command", ["g++ -O2", pytest.param("g++ -O2 -no-pie -fno-pie", marks=pytest.mark.slow)])
def test_an_exception_wipes_as_it_leaves(build, harden, command):
    stock = build(command, "throws.cpp")
    assert secrets_left(stock) and not secrets_left(harden(stock, entries=OWN).path)


@pytest.mark.slow
@pytest.mark.parametrize("command", [PIE, FIXED])
@pytest.mark.parametrize(
    "options", [{"isolate": True}, {"wipe_heap": True}, {"attacker": "speculative"}, {"every_function": True}]
)
def test_the_stronger_options(build, harden, command, options):
    assert left_by(harden(build(command), entries=OWN, **options).path, CIPHER_WAYS + OWN_WAYS) == []


@pytest.mark.slow
@pytest.mark.parametrize("command", [PIE, FIXED, STATIC])
def test_verify_proves_and_runs_it(build, harden, command):
    stock = build(command)
    found = verify(stock, harden(stock, entries=OWN).path, only=["own_many", "own_leaf", "seal"])
    assert found.proof.proved["trampolines"] >= 10
    assert all(body.calls for body in found.bodies) and found.body("seal").stock_left_residue


def test_verify_sees_a_wrong_test_of_the_return_address(build, monkeypatch):
    right = partial.is_inside
    monkeypatch.setattr(partial, "is_inside", lambda ranges: right([(low, high + 1) for low, high in ranges]))
    with pytest.raises(VerificationError, match="the test of a return address"):
        rewrite(build(PIE), dry_run=True)


def test_verify_sees_a_saver_that_loses_a_register(build, monkeypatch):
    right = partial.saver
    monkeypatch.setattr(partial, "saver", lambda real, spec: right(real, spec._replace(registers=spec.registers[1:])))
    with pytest.raises(VerificationError, match="the saver of"):
        rewrite(build(PIE), options=Options(entries=["own_leaf"]), dry_run=True)


@pytest.mark.parametrize("command", [PIE, FIXED, STATIC])
def test_the_copy_survives_strip_and_passes_elflint(build, harden, command, tmp_path):
    hardened = harden(build(command), entries=OWN).path
    assert command == STATIC or "No errors" in tool("eu-elflint", "--gnu-ld", hardened)  # it objects to the stock one
    tool("strip", hardened, "-o", tmp_path / "stripped")
    assert left_by(tmp_path / "stripped", ["direct", "variadic"]) == []
    assert read_manifest(Image((tmp_path / "stripped").read_bytes())) == read_manifest(Image(hardened.read_bytes()))


def test_a_go_program_is_refused_with_advice(build, tmp_path):
    (tmp_path / "go").write_bytes(build(PIE).read_bytes() + b"\xff Go buildinf:")
    with pytest.raises(InputError, match=r"Go runtime.*a C library that Go calls through cgo"):
        rewrite(tmp_path / "go", dry_run=True)


def test_explain(build, capsys):
    assert main(["explain", str(build(PIE)), "own_many", "--entry", "own_many"]) == 0
    printed = capsys.readouterr().out
    assert "called directly" in printed and "is_inside" in printed and "own_many (the real function)" in printed


@pytest.mark.parametrize(
    ("command", "sources", "options", "message"),
    [
        (f"{PIE} -fno-inline", ["server.c"], {}, "no crypto code was found.*`zeroize-rewrite app`.*--entry"),
        (f"{STATIC} -s", ["server.c"], {}, "linked statically and stripped"),
        (PIE, [], {"entries": ["own_mani"]}, "did you mean 'own_many'"),
        (PIE, [], {"boundary": "file"}, "a program has no exports"),
        (PIE, [], {"extra_stack": 4096}, "--extra-stack needs the whole of a library"),
    ],
)
def test_refusals(build, command, sources, options, message):
    with pytest.raises(InputError, match=message):
        rewrite(build(command, *sources), options=Options(**options), dry_run=True)


def test_an_entry_point_may_jump_through_a_pointer_to_a_function_that_needs_no_trampoline(tmp_path):
    (tmp_path / "main.c").write_text("""
        static long constant(void) { return 7; }
        long (*volatile chosen)(void) = constant;
        __attribute__((noipa)) long own_choice(void) { return chosen(); }
        int main(void) { return own_choice() != 7; }""")
    tool("gcc", "-O2", tmp_path / "main.c", "-o", tmp_path / "stock")
    report = rewrite(tmp_path / "stock", tmp_path / "copy", Options(entries=OWN))
    assert report.entry("own_choice").trampoline
    assert subprocess.run([tmp_path / "copy"]).returncode == 0
