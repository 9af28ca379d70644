"""Libraries that are hardened together leave the wipe to the outer call, and each is still clean by itself."""

import shutil

import pytest
from support.building import tool
from support.groups import KEY, LEFT, LOWER, counting, upper
from support.key_on_stack import library
from zeroize_rewrite import Options, audit, verify
from zeroize_rewrite._core.pipeline import prepare
from zeroize_rewrite._progress import SILENT

FUNCTIONS = "shallow", "deep"
# `host STEP...` does each step, and prints a call's result and the pieces of the key that the call has left.
HOST = (
    KEY
    + LEFT
    + r"""
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#ifdef __GLIBC__
#include <linux/filter.h>
#include <linux/seccomp.h>
#endif
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

__attribute__((noinline)) static void clear(void) {
    volatile char below[40000];
    for (int n = 0; n < 40000; n++) below[n] = 0;
}

static void refuse_writable(void) {
#ifdef __GLIBC__
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_mprotect, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 32), BPF_JUMP(BPF_JMP | BPF_JSET, PROT_WRITE, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &(struct sock_fprog){6, rules}))
        puts("no filter");
#endif
}

int main(int count, char **steps) {
    void *opened[16];
    int depth = 0;
    FILL;
    for (char **step = steps + 1; *step; step++) {
        Dl_info place;
        if (strchr(*step, '/')) {
            if (!(opened[depth++] = dlopen(*step, RTLD_LAZY))) return puts(dlerror()), 2;
        } else if (!strcmp(*step, "close")) dlclose(opened[--depth]);
        else if (!strcmp(*step, "filter")) refuse_writable();
        else if (!strcmp(*step, "where"))
            dladdr(dlsym(opened[depth - 1], "op"), &place), printf("%ld 0\n", (long)place.dli_fbase);
        else {
            long (*function)(const unsigned char *) = dlsym(opened[depth - 1], *step);
            clear();
            long result = function(key), left = LEFT(key);
            printf("%ld %ld\n", result, left);
        }
    }
}
"""
)
UPPER = counting("shallow") + counting("deep", "op_deep")
# These call the lower library from code that no call from the program encloses.
UNENCLOSED = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static volatile int is_done;
static long left;
static void use(void) { FILL; deep(key); shallow(key); is_done = 0; }
__attribute__((constructor(101))) static void start(void) { use(); is_done = 0; }
__attribute__((constructor(102))) static void after_start(void) { left = LEFT(key); }
__attribute__((destructor(102))) static void end(void) { use(); is_done = 0; }
__attribute__((destructor(101))) static void after_end(void) { printf("%ld 0\\n", LEFT(key)); }
long by_constructor(void) { return left; }

static const volatile char *volatile stack;
static void *work(void *unused) { FILL; stack = __builtin_frame_address(0); deep(key); shallow(key); return (void *)1; }
static void *loop(void *unused) {
    for (stack = __builtin_frame_address(0);; pause()) { FILL; deep(key); shallow(key); is_done = 1; }
}
static long in_thread(void *(*function)(void *)) {
    char *memory = aligned_alloc(4096, 1 << 18);
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, memory, 1 << 18);
    pthread_create(&thread, &attributes, function, 0);
    if (function == work) pthread_join(thread, 0);
    else while (!is_done) usleep(1000);
    long pieces = 1;
    for (int tries = 0; pieces && tries < 300; tries++, usleep(1000)) { // until the loop has come to wait
        pieces = 0;
        for (const volatile char *at = memory; at < stack; at += 8) pieces += *(volatile long *)at == *(long *)key;
    }
    return pieces;
}
long by_thread(void) { return in_thread(work); }
long by_loop(void) { return in_thread(loop); }
"""
UNUSUAL = """
#include <stdarg.h>
volatile int more;
#define CALLERS(f) \\
    long jump_##f(const unsigned char *key) { return f(key); } \\
    long (*volatile to_##f)(const unsigned char *) = f; \\
    long pointer_##f(const unsigned char *key) { return to_##f(key) + 1; } \\
    long frameless_##f(const unsigned char *key, ...) { \\
        va_list rest; va_start(rest, key); long sum = f(key); \\
        for (int n = more; n; n--) sum += va_arg(rest, long); \\
        return sum; }
CALLERS(shallow) CALLERS(deep)
"""
OWN = LOWER + LEFT + UPPER + "long value(const unsigned char *key) { return shallow(key) + deep(key); }"
INTERPOSER = "long shallow(void) { return 1000; } long deep(void) { return 2000; }"


def together(stock, folder, names=None, **options):
    """Hardens the libraries of one folder into another, as one command line does. Gives the reports by name."""
    paths = [stock / f"lib{name}.so" for name in names] if names else sorted(stock.glob("*.so"))
    folder.mkdir(exist_ok=True)
    outcomes = prepare(paths, f"{folder}/", Options(**options), False, SILENT)
    for each in outcomes:
        each.output.write_bytes(each.hardened.data)
    return {each.output.name: each.report for each in outcomes}


def mixed(folder, *files):
    folder.mkdir()
    for file in files:
        shutil.copy(file, folder)
    return folder


def host_program(workshop, compiler="gcc"):
    def make(directory):
        flags = "-O1", "-w", "-D_GNU_SOURCE", "-pthread", "-Wl,-z,now", "-o", directory / "host"
        tool(compiler, *flags, "-xc", "-", input=HOST)
        return directory / "host"

    return workshop.once("host", compiler, make)


@pytest.fixture
def host(workshop):
    def run(*steps, compiler="gcc", **environment):
        variables = [f"{name}={value}" for name, value in environment.items()]
        printed = tool("env", *variables, host_program(workshop, compiler), *steps)
        return [tuple(map(int, line.split())) for line in printed.splitlines()]

    return run


@pytest.fixture
def pair(workshop):
    """`pair()` gives the folders of the stock and the hardened libraries, and the reports."""

    def build(source=UPPER, flags=(), compiler="gcc", **options):
        def make(directory):
            library(directory / "stock", "lower", LOWER, *flags, compiler=compiler)
            upper(directory / "stock", source, *flags, compiler=compiler)
            return directory / "stock", directory / "hard", together(directory / "stock", directory / "hard", **options)

        return workshop.once("pair", (source, flags, compiler, options), make)

    return build


def assert_all_leak(calls):
    assert calls and all(left for _, left in calls)


@pytest.mark.parametrize(
    ("flags", "compiler"), [((), "gcc"), (("-Wl,-z,lazy",), "gcc"), (("-fno-plt",), "gcc"), ((), "musl-gcc")], ids=str
)
def test_only_the_outer_call_wipes(pair, host, flags, compiler):
    stock, hard, _ = pair(flags=flags, compiler=compiler)
    steps = "op", "op_deep", *FUNCTIONS
    before, after = (host(folder / "libupper.so", *steps, compiler=compiler) for folder in (stock, hard))
    assert_all_leak(before)
    assert all(inside for inside, _ in after[:2])
    assert after[2:] == [(result, 0) for result, _ in before[2:]]
    assert [left for _, left in after[:2]] == [0, 0]


def test_a_leader_may_have_only_names_that_start_with_an_underscore(pair, host):
    calls = host(pair(flags=("-Dshallow=__shallow", "-Ddeep=__deep"))[1] / "libupper.so", "op", "op_deep")
    assert [(bool(inside), left) for inside, left in calls] == [(True, 0)] * 2


def test_a_member_is_clean_when_it_is_loaded_alone(pair, host):
    before, after = (host(folder / "liblower.so", *FUNCTIONS) for folder in pair()[:2])
    assert_all_leak(before)
    assert after == [(result, 0) for result, _ in before]


def test_a_member_wipes_for_a_stock_caller_and_after_a_stock_callee(pair, host, tmp_path):
    stock, hard, _ = pair()
    assert_all_leak(host(stock / "libupper.so", "op", "op_deep"))
    caller = mixed(tmp_path / "caller", stock / "libupper.so", hard / "liblower.so")
    assert host(caller / "libupper.so", "op", "op_deep") == [(0, 0), (0, 0)]
    callee = mixed(tmp_path / "callee", hard / "libupper.so", stock / "liblower.so")
    assert [left for _, left in host(callee / "libupper.so", "op", "op_deep")] == [0, 0]


@pytest.mark.parametrize("other", ["alone", "another group", "newer"])
def test_a_member_is_clean_beside_one_from_another_run(pair, host, tmp_path, other):
    stock, hard, _ = pair()
    source = mixed(tmp_path / "stock", *stock.iterdir())
    if other == "newer":
        library(source, "lower", LOWER.replace("256", "3000").replace("12000", "18000"))
    if other == "another group":
        upper(source, UPPER, name="third")
    together(source, tmp_path / "other", ["lower"] if other == "alone" else None)
    assert_all_leak(host(source / "libupper.so", "op", "op_deep"))
    folder = mixed(tmp_path / "mixed", hard / "libupper.so", tmp_path / "other/liblower.so")
    calls = host(folder / "libupper.so", "op", "op_deep")
    assert [left for _, left in calls] == [0, 0]
    assert all(bool(inside) == (other == "newer") for inside, _ in calls)


def test_a_file_in_the_place_of_a_closed_member_is_outside(pair, host, tmp_path):
    stock, hard, _ = pair()
    folder = mixed(tmp_path / "mixed", *hard.iterdir())
    # Its segments take as much room as the member's, so that it is mapped at the same place.
    loads = [line.split() for line in tool("readelf", "-lW", hard / "libupper.so").splitlines() if " LOAD " in line]
    size = int(loads[-1][2], 16) + int(loads[-1][5], 16)
    stranger = upper(folder, f"{UPPER}char room[{size - 0x5000}];", name="stranger")
    member = folder / "libupper.so", "where", "op", "close"
    calls = host(folder / "liblower.so", *member, stranger, "where", "op", "close", *member)
    assert 0 <= calls[2][0] - calls[0][0] < size // 2
    assert calls[3] == (0, 0)
    assert calls[1] == calls[5] == (host(stock / "libupper.so", "op")[0][0], 0)


def test_a_call_from_a_waived_entry_point_is_wiped(pair, host):
    stock, hard, _ = pair(skip=("op",))
    assert_all_leak(host(stock / "libupper.so", "op"))
    assert host(hard / "libupper.so", "op") == [(0, 0)]


def test_a_call_from_a_constructor_a_destructor_or_a_thread_is_wiped(pair, host):
    steps = "by_constructor", "by_thread", "by_loop"
    before, after = (host(folder / "libupper.so", *steps) for folder in pair(KEY + UNENCLOSED)[:2])
    assert len(before) == 4 and all(left for left, _ in before)
    assert [left for left, _ in after] == [0] * 4


def test_a_call_from_the_constructor_that_the_added_code_extends_is_wiped(pair, host):
    source = KEY + UNENCLOSED.replace(
        "__attribute__((constructor(101))) static", '__attribute__((visibility("hidden")))'
    )
    before, after = (
        host(folder / "libupper.so", "by_constructor") for folder in pair(source, ("-Wl,-init,start",))[:2]
    )
    assert before[0][0] and after[0][0] == 0


def test_a_call_by_a_jump_a_pointer_or_a_function_without_a_frame_is_wiped(pair, host):
    steps = [f"{name}_{function}" for name in ("jump", "pointer", "frameless") for function in FUNCTIONS]
    before, after = (host(folder / "libupper.so", *steps) for folder in pair(UNUSUAL)[:2])
    assert_all_leak(before)
    assert after == [(result, 0) for result, _ in before]


@pytest.mark.slow
def test_a_group_may_have_more_members_than_a_trampoline_tests(host, tmp_path):
    library(tmp_path / "stock", "lower", LOWER)
    names = [upper(tmp_path / "stock", UPPER, name=f"upper{number}").name for number in range(9)]
    together(tmp_path / "stock", tmp_path / "hard")
    before, after = (
        host(*(step for name in names for step in (tmp_path / folder / name, "op", "op_deep")))
        for folder in ("stock", "hard")
    )
    assert_all_leak(before)
    assert [left for _, left in after] == [0] * 18
    assert sum(bool(inside) for inside, _ in after) == 14


def test_the_report_names_the_group(pair, harden):
    stock, _, reports = pair()
    assert [report.group for report in reports.values()] == [["liblower.so", "libupper.so"]] * 2
    assert harden(stock / "liblower.so").report.group == []


@pytest.mark.parametrize("name", ["liblower.so", "libupper.so"])
def test_a_member_is_verified(pair, name):
    stock, hard, _ = pair()
    assert verify(stock / name, hard / name).proof.proved


@pytest.mark.parametrize("names", [["liblower.so"], ["libupper.so"], ["liblower.so", "libupper.so"]], ids=str)
def test_an_audit_finds_members_clean(pair, workshop, names):
    def verdicts(folder):
        command = host_program(workshop), folder / "libupper.so", "op", "op_deep", *FUNCTIONS
        return {each.verdict for each in audit([folder / name for name in names], command)}

    stock, hard, _ = pair()
    assert "clean" not in verdicts(stock)
    assert verdicts(hard) == {"clean"}


@pytest.fixture
def own(workshop, harden):
    """`own()` gives a library that calls its own exports, stock and hardened."""

    def build(*flags, compiler="gcc"):
        stock = workshop.once(
            "own", (flags, compiler), lambda folder: library(folder, "own", OWN, *flags, compiler=compiler)
        )
        return stock, harden(stock).path

    return build


@pytest.mark.parametrize(
    ("flags", "compiler", "first"),
    [((), "gcc", ()), ((), "gcc", ("filter",)), (("-Wl,-z,lazy",), "gcc", ()), ((), "musl-gcc", ())],
    ids=["bound at load", "mprotect refused", "lazy", "musl"],
)
def test_a_call_to_an_own_export_leaves_the_wipe_to_the_outer_call(own, host, flags, compiler, first):
    files = own(*flags, compiler=compiler)
    before, after = (host(*first, file, "value", "op", "op_deep", compiler=compiler) for file in files)
    assert_all_leak(before)
    assert after[0][0] == before[0][0]
    # Slots that could not be changed still lead to the trampolines, which may wipe early.
    assert first or (after[1][0] and after[2][0])
    assert [left for _, left in after] == [0, 0, 0]


@pytest.mark.parametrize("flags", [(), ("-Wl,-z,lazy",), ("-fno-plt",)], ids=str)
def test_an_own_export_can_be_interposed(own, host, tmp_path, flags):
    interposer = library(tmp_path, "interposer", INTERPOSER)
    assert [host(file, "value", LD_PRELOAD=interposer) for file in own(*flags)] == [[(3000, 0)]] * 2


@pytest.mark.parametrize("flag", ["-Wl,-Bsymbolic", "-fvisibility=protected"])
def test_a_call_that_the_linker_has_bound_stays_direct(own, flag):
    _, hardened = own(flag)
    code = tool("objdump", "-d", "-j.text", hardened)
    exported = next(line.split()[0] for line in tool("nm", "-D", hardened).splitlines() if line.endswith(" shallow"))
    targets = {int(line.split()[-2], 16) for line in code.splitlines() if "\tcall " in line and "*" not in line}
    real = next(line.split()[0] for line in tool("nm", "-D", own(flag)[0]).splitlines() if line.endswith(" shallow"))
    assert int(real, 16) in targets and int(exported, 16) not in targets
