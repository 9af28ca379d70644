"""An exception wipes under an unwinder that is loaded after the library, or that is private to some file."""

import re

import pytest
from support.building import need, tool
from support.key_on_stack import assert_wiped, counter, library, outcome
from zeroize_rewrite import Options, rewrite
from zeroize_rewrite._cli import main
from zeroize_rewrite._system.locate import locate

# One entry point for each kind of landing pad: in a tracked frame, in a fixed one, and in a function without a frame.
SOURCE = """
#include <stdarg.h>
#include <unistd.h>
static EXPAND(expand, 12000)
long calls_back(const unsigned char *key, void (*sink)(long)) { sink(expand(key)); return 0; }
long variadic(const unsigned char *key, void (*sink)(long), ...) {
    va_list list;
    va_start(list, sink);
    long sum = expand(key);
    for (long next; (next = va_arg(list, long));) sum += next;
    sink(sum);
    return 0;
}
long waits(const unsigned char *key) { long sum = expand(key); return read(-1, &sum, 1) + sum; }
"""
DECLARATIONS = """extern "C" long calls_back(const unsigned char *, void (*)(long)),
    variadic(const unsigned char *, void (*)(long), ...), waits(const unsigned char *);"""
# Each call is left through two of the library's frames, with a destructor between them.
THROWING = f"""{DECLARATIONS}
static const unsigned char *secret;
static long destroyed;
struct Counted {{ ~Counted() {{ destroyed += 100; }} }};
static void throws(long) {{ throw 7; }}
extern "C" long op(const unsigned char *key) {{
    secret = key;
    try {{ calls_back(key, [](long) {{ Counted counted; variadic(secret, throws, 1L, 2L, 3L, 4L, 5L, 6L, 0L); }}); }}
    catch (int code) {{ destroyed += code; }}
    try {{ variadic(key, [](long) {{ try {{ calls_back(secret, throws); }} catch (...) {{ throw; }} }}, 0L); }}
    catch (int code) {{ return destroyed + code; }}
    return 0;
}}"""
PRIVATE = "-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL", "-s"
UNWINDERS = {
    "libgcc": (),
    "private libgcc": PRIVATE,
    "LLVM": ("-nodefaultlibs", "-l:libc++abi.so.1", "-l:libunwind.so.1", "-lc"),
    "libunwind8": ("-Wl,--no-as-needed", "-l:libunwind.so.8"),
}
# It counts the key on the thread's own stack, in a destructor that runs once the thread has been unwound.
ENDING = r"""
#include <pthread.h>
#include <string.h>
long calls_back(), variadic(), waits();
static char stack[1 << 17] __attribute__((aligned(4096)));
static const unsigned char *secret;
static void leave(long unused) { pthread_exit(0); }
static void *work(void *unused) { CALL; return work; }
long op(const unsigned char *key) {
    pthread_t thread;
    pthread_attr_t attributes;
    void *result;
    secret = key;
    pthread_attr_init(&attributes), pthread_attr_setstack(&attributes, stack, sizeof stack);
    pthread_create(&thread, &attributes, work, 0), pthread_join(thread, &result);
    long pieces = 0;
    for (size_t at = 0; at + 8 <= sizeof stack; at++) pieces += !memcmp(stack + at, key, 8);
    return result == work ? -1 : pieces;
}"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    stock, hardened = tmp_path_factory.mktemp("stock"), tmp_path_factory.mktemp("hardened")
    rewrite(library(stock, "cipher", SOURCE), hardened / "libcipher.so")
    return stock, hardened


def with_each(workshop, folders, module):
    """The C library is loaded first, when the process has no unwinder."""
    return (outcome(counter(workshop), folder / "libcipher.so", module) for folder in folders)


@pytest.mark.parametrize("unwinder", UNWINDERS)
def test_an_unwinder_that_comes_later(unwinder, workshop, folders, tmp_path):
    flags = f"-L{folders[0]}", "-lcipher", *UNWINDERS[unwinder]
    before, after = with_each(workshop, folders, library(tmp_path, "host", THROWING, *flags, compiler="g++"))
    assert before[0] == 114
    assert_wiped(before, after)


@pytest.mark.parametrize(
    "call",
    ["calls_back(secret, leave)", "variadic(secret, leave, 0L)", "pthread_cancel(pthread_self()), waits(secret)"],
)
def test_a_thread_that_ends_inside_a_call(call, workshop, folders, tmp_path):
    module = library(tmp_path, "host", ENDING, f"-DCALL={call}", f"-L{folders[0]}", "-lcipher")
    before, after = with_each(workshop, folders, module)
    assert before[0] > 0 and after[0] == 0


@pytest.mark.slow
def test_a_library_that_throws_with_its_own_unwinder(workshop, tmp_path):
    source = 'static EXPAND(expand, 9000) extern "C" void fails(const unsigned char *key) { throw expand(key); }'
    stock = library(tmp_path, "cipher", source, "-static-libstdc++", "-static-libgcc", "-s", compiler="g++")
    host = 'extern "C" { void fails(void *); long op(void *key) { try { fails(key); } catch (...) { return 5; } } }'
    module = library(tmp_path, "host", host, "-lcipher", compiler="g++")
    rewrite(stock, tmp_path / "hardened" / stock.name)
    assert_wiped(*with_each(workshop, (tmp_path, tmp_path / "hardened"), module))


def test_a_private_copy_of_llvms_unwinder_is_named(folders, tmp_path):
    """Debian has no static one to link, so the library only takes a message from the shared one."""
    message = re.search(rb"libunwind: [ -!#-\[]+", locate("libunwind.so.1").read_bytes())[0].decode()
    report = rewrite(library(tmp_path, "cipher", f'{SOURCE} const char message[] = "{message}";'), dry_run=True)
    assert any("LLVM's or libunwind's unwinder" in text for text in report.weakened)
    assert not rewrite(folders[0] / "libcipher.so", dry_run=True).weakened


def test_app_names_a_program_with_a_private_copy_of_libunwind(folders, tmp_path, capsys):
    def verdict(*flags):
        source = THROWING + "int main() { static unsigned char key[32]; return op(key) != 114; }"
        linking = f"-L{folders[0]}", f"-Wl,-rpath,{folders[0]}", "-lcipher", *flags, *PRIVATE
        tool("g++", "-O2", "-no-pie", "-xc++", "-", *linking, "-o", tmp_path / "program", input=source)
        arguments = "--add", f"{folders[0]}/libcipher.so", "--no-cache", "-o", f"{tmp_path}/app"
        assert main(["app", f"{tmp_path}/program", *arguments]) == 0
        tool(tmp_path / "app/run", tmp_path / "program")
        return "".join(capsys.readouterr())

    with_libunwind = "-nodefaultlibs", "-l:libstdc++.a", "-l:libunwind.a", "-l:liblzma.so.5", "-lc", "-lgcc"
    assert "private unwinder" in verdict(*with_libunwind)
    assert "private unwinder" not in verdict()


STATIC_PROGRAM = r"""
#include <stdio.h>
static unsigned char key[32];
static __attribute__((noinline)) void expand() {
    volatile unsigned char schedule[9000];
    for (int at = 0; at < 9000; at++) schedule[at] = key[at % 32];
}
extern "C" __attribute__((noinline)) void fails(int code) { expand(); if (code) throw code; }
int main(int count, char **) {
    for (int at = 0; at < 32; at++) key[at] = 0x81 + 3 * at;
    try { fails(count); } catch (int code) { count += code; }
    volatile unsigned char *top;
    __asm__ volatile("mov %%rsp, %0" : "=r"(top));
    int pieces = 0;
    for (volatile unsigned char *at = top - 12000; at < top; at++) pieces += at[0] == key[0] && at[7] == key[7];
    printf("%d %d 0\n", count, pieces);
}"""


@pytest.mark.parametrize("linking", ["-static", pytest.param("-static-pie", marks=pytest.mark.slow)])
def test_a_static_program(linking, tmp_path):
    need("g++")
    tool("g++", "-O2", "-fPIE", linking, "-xc++", "-", "-o", tmp_path / "stock", input=STATIC_PROGRAM)
    rewrite(tmp_path / "stock", tmp_path / "copy", Options(entries=["fails"]))
    assert_wiped(outcome(tmp_path / "stock"), outcome(tmp_path / "copy"))
