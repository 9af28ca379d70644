"""The audit sees what a real program's calls leave behind, and the program does not notice it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support.building import DRIVERS, GCC, MUSL, header, need, only_source, tool
from support.installed import INSTALLED
from zeroize_rewrite import InputError, Options, audit
from zeroize_rewrite._cli import main
from zeroize_rewrite._commands.audit.counters import FOREIGN, NO_RETURN, TOO_DEEP

SECRET = (0x5EC2E7D1C0DEF00D).to_bytes(8, "little")  # samples/secret.h
SCALAR = Options(returns="scalar")
PROGRAM = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>
#include "depth.h"

static void call(void) { shallow(1); }
static void *many(void *unused) { for (int n = 0; n < 1000; n++) call(); return NULL; }
static void on_signal(int number) { call(); }
static jmp_buf away;
static void jump(void) { longjmp(away, 1); }

static void threads(int count, size_t stack) {
    pthread_t each[8];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack);
    for (int n = 0; n < count; n++) pthread_create(&each[n], &attributes, many, NULL);
    for (int n = 0; n < count; n++) pthread_join(each[n], NULL);
}

/* The stack is an array in a live frame, with live data right below it. */
static int borrowed_stack(int is_fibre) {
    struct { volatile char live[4096]; char stack[32768]; } frame;
    memset((char *)frame.live, 1, sizeof frame.live);
    if (is_fibre) {
        static ucontext_t fibre, back;
        getcontext(&fibre);
        fibre.uc_stack = (stack_t){.ss_sp = frame.stack, .ss_size = sizeof frame.stack};
        fibre.uc_link = &back;
        makecontext(&fibre, call, 0);
        swapcontext(&back, &fibre);
    } else {
        sigaltstack(&(stack_t){.ss_sp = frame.stack, .ss_size = sizeof frame.stack}, NULL);
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, NULL);
        raise(SIGUSR1);
    }
    return frame.live[0] != 1 || frame.live[4095] != 1;
}

int main(int count, char **words) {
#define ON(name) if (!strcmp(words[1], name))
    ON("once") { errno = 77; call(); return errno != 77; }
    ON("threads") threads(8, 1 << 20), threads(2, 20 << 10);
    ON("children") {
        call();
        if (!fork()) call(), execl(words[0], words[0], "once", NULL);
        int status;
        return wait(&status), status;
    }
    ON("no_files") setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0}), threads(1, 1 << 20);
    ON("crash") call(), raise(SIGKILL);
    ON("nested") pauses(call);
    ON("longjmp") { if (!setjmp(away)) pauses(jump); call(); }
    ON("deep") recursive(2000);
    ON("hole") leaves_a_hole();
    ON("fibre") return borrowed_stack(1);
    ON("signal_stack") return borrowed_stack(0);
    ON("table") {
        const struct function_list *list;
        get_function_list(&list);
        list->sign(1);
    }
    ON("arguments") for (int n = 2; n < count; n++) call(), puts(words[n]);
    return 0;
}
"""
OPENER = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).length(b'four') == 5 or sys.exit(9)"


def build_program(workshop, *flags):
    def make(directory):
        (directory / "user.c").write_text(PROGRAM)
        link = workshop.library("depth"), "-pthread", "-Wl,-z,now", *flags
        tool("gcc", "-O1", f"-I{header('depth').parent}", "user.c", *link, "-o", "user", cwd=directory)
        return directory / "user"

    return workshop.once("audited", (PROGRAM, flags), make)


@pytest.fixture
def program(workshop):
    return build_program(workshop)


@pytest.fixture
def stock(workshop):
    return workshop.library("depth")


@pytest.fixture
def hardened(stock, harden):
    return harden(stock, returns="scalar").path


def installed(name):
    if not INSTALLED[name].path.exists():
        pytest.skip(f"{name} is not installed")
    return INSTALLED[name].path


def called(result):
    return {entry.name: entry for entry in result.entries if entry.calls}


def assert_only_stock_leaks(stock, hardened, command, names):
    before, after = audit(stock, command), audit(hardened, command)
    assert (before.exit_status, before.verdict, before.hardened) == (0, "residue", False)
    assert all(before.entry(name).stack_bytes and before.entry(name).registers for name in names)
    assert [entry for entry in after.entries if entry.verdict not in ("clean", "not called")] == []
    assert (after.exit_status, after.verdict, after.hardened) == (0, "clean", True)
    assert all(after.entry(name).calls == before.entry(name).calls for name in names)
    return before, after


def test_minisign_on_libsodium(harden, tmp_path):
    library, public, private = installed("libsodium"), tmp_path / "public", tmp_path / "private"
    tool("minisign", "-G", "-W", "-p", public, "-s", private)
    command = ["minisign", "-S", "-s", private, "-m", public]
    for result in assert_only_stock_leaks(library, harden(library).path, command, ["crypto_sign_detached"]):
        assert all(entry.depth <= entry.bound for entry in result.entries if entry.bound)
        assert result.entry("crypto_sign_ed25519_detached").verdict == "not called"  # only the library calls it
    tool("minisign", "-V", "-p", public, "-m", public)


@pytest.mark.slow
def test_openssl_on_libcrypto(harden, tmp_path):
    need("openssl")
    library, key = installed("libcrypto"), tmp_path / "key"
    script = """openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384 -out "$0" &&
        openssl dgst -sha256 -sign "$0" -out "$0.sig" "$0" && openssl genpkey -quiet -algorithm RSA -out "$0.rsa" &&
        openssl enc -aes-256-cbc -pbkdf2 -k word -in "$0" -out "$0.enc" """
    assert_only_stock_leaks(library, harden(library).path, ["sh", "-c", script, key], ["EVP_DigestSignFinal"])
    tool("openssl", "dgst", "-sha256", "-prverify", key, "-signature", f"{key}.sig", key)


@pytest.mark.slow
def test_pkcs11_tool_on_softhsm(harden, tmp_path, monkeypatch):
    need("pkcs11-tool")
    library, settings = installed("pkcs11"), tmp_path / "softhsm2.conf"
    (tmp_path / "tokens").mkdir()
    settings.write_text(f"directories.tokendir = {tmp_path}/tokens\n")
    monkeypatch.setenv("SOFTHSM2_CONF", str(settings))
    tool("softhsm2-util", "--init-token", "--free", "--label", "test", "--pin", "1234", "--so-pin", "5678")
    script = """p="pkcs11-tool --module $0 --login --pin 1234"
        $p --keypairgen --key-type EC:prime256v1 --id $1 && $p --sign -m ECDSA --id $1 -i "$2" -o "$2.sig" """
    (message := tmp_path / "digest").write_bytes(bytes(range(32)))
    before, after = (
        audit(module, ["sh", "-c", script, module, key, message])
        for module, key in ((library, "01"), (harden(library).path, "02"))
    )
    assert (before.exit_status, before.entry("C_Sign").verdict, before.entry("C_Login").verdict) == (
        0,
        *["residue"] * 2,
    )
    assert [entry for entry in after.entries if entry.verdict not in ("clean", "not called")] == []
    assert (after.verdict, after.entry("C_Sign").calls) == ("clean", before.entry("C_Sign").calls)


def test_a_depth_that_is_too_small_is_caught(stock, hardened, harden, program, tmp_path, without_real_code):
    (policy := tmp_path / "policy.toml").write_text('version = 1\n[[function]]\nmatch = "leaves_a_hole"\ndepth = 256\n')
    short = harden(stock, returns="scalar", policies=(policy,)).path
    entry = audit(short, [program, "hole"], SCALAR).entry("leaves_a_hole")
    assert (entry.verdict, entry.wrapped, entry.registers) == ("residue", True, [])
    assert entry.residue[0].start >= 256 and entry.residue[-1].end > 20000
    assert audit(hardened, [program, "hole"], SCALAR).verdict == "clean"


def test_an_entry_point_that_was_left_out_is_watched(stock, harden, program):
    partial = harden(stock, returns="scalar", skip=("shallow",)).path
    entry = audit(partial, [program, "once"], SCALAR).entry("shallow")
    assert (entry.verdict, entry.wrapped) == ("residue", False)


@pytest.mark.parametrize(("part", "left"), [("general", "rsi"), ("vector", "xmm15")])
def test_registers_alone_are_residue(stock, harden, program, part, left):
    parts = tuple(sorted({"stack", "general", "vector", "flags"} - {part}))
    entry = audit(harden(stock, returns="scalar", clear=parts).path, [program, "once"], SCALAR).entry("shallow")
    assert (entry.verdict, entry.stack_bytes) == ("residue", 0)
    assert left in entry.registers and {"rsi", "xmm15"} & {*entry.registers} == {left}


def test_registers_that_may_hold_results_are_reported_apart(stock, harden, program):
    unsure = harden(stock).path
    entry = audit(unsure, [program, "once"]).entry("shallow")
    assert (entry.registers, {"rdx", "xmm0"} - {*entry.possible_results}) == ([], set())
    entry = audit(unsure, [program, "once"], Options(headers=[header("depth")])).entry("shallow")
    assert (entry.verdict, entry.possible_results, entry.registers) == ("residue", [], ["rdx", "xmm0", "xmm1"])


@pytest.mark.parametrize(("scenario", "calls"), [("threads", 10000), ("children", 3), ("no_files", 1000)])
def test_every_call_is_counted(stock, hardened, program, scenario, calls):
    for library, dirty in ((stock, calls), (hardened, 0)):
        result = audit(library, [program, scenario], SCALAR)
        entry = result.entry("shallow")
        assert (result.exit_status, entry.calls, entry.dirty_calls, entry.unobserved) == (0, calls, dirty, {})


def test_a_function_behind_a_table_is_watched(stock, hardened, program):
    for library, verdict in ((stock, "residue"), (hardened, "clean")):
        entries = called(audit(library, [program, "table"], SCALAR)).values()
        assert [entry.verdict for entry in entries if entry.kind == "table"] == [verdict]


def test_a_call_from_a_callback_is_judged_with_the_outer_one(stock, harden, program):
    result = audit(harden(stock, returns="scalar", skip=("shallow",)).path, [program, "nested"], SCALAR)
    assert (result.verdict, result.entry("pauses").calls, result.entry("shallow").nested_calls) == ("clean", 1, 1)


@pytest.mark.parametrize(
    ("scenario", "name", "reason"),
    [
        ("fibre", "shallow", FOREIGN),
        ("signal_stack", "shallow", FOREIGN),
        ("longjmp", "pauses", NO_RETURN),
        ("deep", "recursive", TOO_DEEP),
    ],
    ids=lambda value: value[:12],
)
def test_a_call_not_seen_in_full_is_not_clean(hardened, program, scenario, name, reason):
    result = audit(hardened, [program, scenario], SCALAR, window=16384)
    assert (result.exit_status, result.verdict) == (0, "incomplete")
    assert {entry.name: entry.unobserved for entry in result.entries if entry.unobserved} == {name: {reason: 1}}


def test_a_larger_window_sees_a_deep_call(hardened, program):
    result = audit(hardened, [program, "deep"], SCALAR, window=4 << 20)
    assert result.verdict == "clean" and result.entry("recursive").depth > 16384


@pytest.mark.parametrize(
    ("sample", "driver", "toolchain"),
    [
        *((name, name, GCC) for name in ("conventions", "linkage", "unwinding", "handwritten")),
        ("depth", "fibres", GCC),
        ("conventions", "conventions", MUSL),
    ],
    ids=str,
)
def test_programs_behave_as_usual(workshop, harden, capfd, sample, driver, toolchain):
    stock = workshop.library(sample, toolchain)
    program = workshop.program(only_source(DRIVERS, driver), stock, compiler=toolchain.compiler)
    usual = tool(program, env={**os.environ, "LD_LIBRARY_PATH": str(stock.parent)})
    for library in (stock, harden(stock).path):
        result = audit(library, [program])
        assert (result.exit_status, capfd.readouterr().out) == (0, usual)
        assert called(result)


def test_a_processor_without_xsave(stock, hardened, program):
    need("qemu-x86_64")
    for library, verdict in ((stock, "residue"), (hardened, "clean")):
        result = audit(library, ["qemu-x86_64", "-cpu", "qemu64", program, "once"], SCALAR)
        assert (result.exit_status, result.verdict, result.registers_seen) == (0, verdict, "SSE2")


def test_upper_halves_and_x87_are_seen(tmp_path):
    (tmp_path / "wide.c").write_text("""
        void upper(void) { __asm__("vpcmpeqd %ymm9, %ymm9, %ymm9; movaps %xmm9, %xmm8; pxor %xmm8, %xmm9"); }
        void x87(void) { __asm__("fldpi; fstp %st(0)"); }
    """)
    (tmp_path / "main.c").write_text("void upper(void), x87(void); int main(void) { upper(), x87(); }")
    tool("gcc", "-O2", "-shared", "-fPIC", "wide.c", "-o", "libwide.so", cwd=tmp_path)
    tool("gcc", "main.c", "-L.", "-lwide", "-o", "main", cwd=tmp_path)
    result = audit(tmp_path / "libwide.so", [tmp_path / "main"])
    assert [result.entry(name).registers for name in ("upper", "x87")] == [["xmm8", "xmm9"], ["st7"]]


def test_the_library_is_found_by_rpath(workshop, stock):
    program = build_program(workshop, f"-Wl,--disable-new-dtags,-rpath,{stock.parent}")
    assert audit(stock, [program, "once"]).entry("shallow").calls == 1


def test_dlopen_by_path_by_another_name_and_with_origin(workshop, tmp_path):
    for name in ("module", "lib"):
        (tmp_path / name).mkdir()
    tool("gcc", "-shared", "-xc", os.devnull, "-o", tmp_path / "lib/libbeside.so")
    needs = "-Wl,--no-as-needed", f"-L{tmp_path}/lib", "-lbeside", "-Wl,-rpath,$ORIGIN/../lib"
    library = shutil.copy(workshop.library("small", GCC, *needs), tmp_path / "module/a module.so")
    content = library.read_bytes()
    (link := tmp_path / "other.so").symlink_to(library)
    script = '"$0" -c "$1" "$2" && "$0" -c "$1" "$3"'
    result = audit(library, ["sh", "-c", script, sys.executable, OPENER, library, link])
    assert (result.exit_status, result.entry("length").calls) == (0, 2)
    assert library.read_bytes() == content
    twin = shutil.copy(library, tmp_path / "module/twin.so")
    assert audit(library, [sys.executable, "-c", OPENER, twin]).verdict == "not called"


def test_secrets_are_found_whole_and_in_words(stock, hardened, program):
    secrets = [SECRET, b"none" + SECRET[:4][::-1] + b"such", b"not there at all"]
    whole, part = audit(stock, [program, "once"], secrets=secrets).entry("shallow").secrets
    assert (whole.secret, whole.whole, whole.words, whole.of_words) == (1, True, 2, 2)
    assert whole.depth and {"r10", "xmm15"} <= {*whole.registers}
    assert (part.secret, part.whole, part.words, part.of_words) == (2, False, 1, 3)
    assert audit(hardened, [program, "once"], SCALAR, secrets=secrets).verdict == "clean"


def test_a_secret_reaches_no_report_file_or_child(stock, program, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (typed := tmp_path / "typed").write_text(f"\ufeff{SECRET.hex().upper()}\r\n")
    script = '"$0" once && cat /proc/$$/cmdline /proc/$$/environ | tr -d "\\0"'
    words = ["--secret", SECRET.hex(), f"--secret=@{typed}", "--report", tmp_path / "a.json", "--", "sh", "-c", script]
    done = subprocess.run(
        [sys.executable, "-m", "zeroize_rewrite", "audit", stock, *words, program],
        env={**os.environ, "TMPDIR": str(scratch)},
        capture_output=True,
    )
    assert done.returncode == 1 and b"LD_AUDIT" in done.stdout
    assert all(b"secret %d: shallow left all of it" % number in done.stdout for number in (1, 2))
    everything = done.stdout + done.stderr + (tmp_path / "a.json").read_bytes()
    assert SECRET not in everything and SECRET.hex().encode() not in everything.lower()
    assert [*scratch.iterdir()] == []


@pytest.mark.parametrize(
    ("scenario", "code", "text"),
    [("once", 0, "clean"), ("longjmp", 1, "did not return"), ("crash", 2, "signal 9"), ("idle", 2, "never called")],
)
def test_exit_codes(hardened, program, tmp_path, capfd, scenario, code, text):
    report = tmp_path / "audit.json"
    assert main(["audit", str(hardened), f"--report={report}", "--", str(program), scenario]) == code
    assert text in "".join(capfd.readouterr())
    document = json.loads(report.read_text())
    assert (document["verdict"] == "clean") == (code == 0)
    assert any(entry["calls"] for entry in document["entries"]) == (scenario != "idle")


def test_the_command_gets_its_arguments_as_typed(hardened, program, capfd):
    assert main(["audit", str(hardened), "--", str(program), "arguments", "--", "--help", "a b"]) == 0
    assert capfd.readouterr().out.startswith("--\n--help\na b\n")


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ([], "no command"),
        (["--"], "no command"),
        (["--", "/no/such/program"], "no such program"),
        (["--secret", "c0ffee0z", "--", "true"], "hexadecimal"),
        (["--secret", "c0ffee", "--", "true"], "from 4 to 256 bytes"),
        (["--secret", "00000000", "--", "true"], "wiped"),
        (["--secret", "@/no/such/file", "--", "true"], "cannot read"),
        ([*["--secret=c0ffee01"] * 9, "--", "true"], "at most 8"),
        (["--window", "0", "--", "true"], "window"),
        (["--report", "audit.txt", "--", "true"], ".json or .html"),
    ],
)
def test_bad_usage(stock, capfd, words, text):
    assert main(["audit", str(stock), *words]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert text in line and "c0ffee" not in line


def test_a_python_without_memfd_create(stock, program, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert audit(stock, [program, "once"]).verdict == "residue"


def test_a_command_in_one_string_is_refused(stock):
    with pytest.raises(InputError, match="list"):
        audit(stock, "true")


def test_a_hostile_name_is_shown_as_text(tmp_path, capfd):
    name = "<b>\x1b[2Jx"
    (tmp_path / "odd.c").write_text("int placeholder(int a) { volatile int b = a; return b; }")
    tool("gcc", "-O2", "-fPIC", "-c", "odd.c", cwd=tmp_path)
    tool("objcopy", f"--redefine-sym=placeholder={name}", "odd.o", cwd=tmp_path)
    tool("gcc", "-shared", "odd.o", "-o", "odd.so", cwd=tmp_path)
    library, script = str(tmp_path / "odd.so"), "import ctypes, sys; ctypes.CDLL(sys.argv[1])[sys.argv[2]](7)"
    reports = [f"--report={tmp_path}/audit.{kind}" for kind in ("json", "html")]
    assert main(["audit", library, *reports, "--", sys.executable, "-c", script, library, name]) == 1
    shown = "".join(capfd.readouterr())
    assert r"<b>\x1b[2Jx" in shown and "\x1b" not in shown
    assert json.loads((tmp_path / "audit.json").read_text())["entries"][0]["name"] == name
    assert name not in (tmp_path / "audit.html").read_text()
