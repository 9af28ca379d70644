"""C that is linked into a hardened file runs there, unwinds, and leaves the file verifiable."""

import re
import shutil
import subprocess
import sys

import pytest
from support.building import tool
from zeroize_patches.errors import EncodingError
from zeroize_patches.runtime import build
from zeroize_patches.x86_64 import embedded
from zeroize_patches.x86_64 import runtime as added
from zeroize_patches.x86_64.assembler import Assembly
from zeroize_rewrite import Options, rewrite, verify

FIRST = """
#include <execinfo.h>
#include <stdio.h>
#pragma weak backtrace
#pragma weak printf
void absent(void) __attribute__((weak));
int twice(int), count_calls(void);
void announce(void), unreached(void);
extern const int setting;
__attribute__((noinline)) static int frames(void) { void *found[16]; return backtrace(found, 16); }
void announce(void) {
    count_calls();
    printf("%d %d %d %d\\n", twice(setting), count_calls(), absent != 0, frames());
}
void unreached(void) { absent(); }
"""
SECOND = "int count_calls(void); static int calls; int count_calls(void) { return ++calls; }"
ASSEMBLY = """
.routine twice
lea eax, [rdi + rdi]
ret
.align 4
setting:
.data 15000000
.routine announces
.clobbers caller_saved
jmp @announce
.embed sample
.embed sample, count_calls
"""


def compile_sample(folder, **sources):
    (folder / "sample").mkdir()
    for script in build.SOURCES.glob("*.py"):
        shutil.copy(script, folder)
    (folder / "sample/target.toml").write_text('kind = "embedded"')
    for name, source in sources.items():
        (folder / f"sample/{name}.c").write_text(source)
    return subprocess.run([sys.executable, folder / "build.py"], capture_output=True, text=True)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedded")
    assert compile_sample(folder, first=FIRST, second=SECOND).stderr == ""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "SOURCES", folder)
        return embedded.pieces("sample")


@pytest.mark.parametrize("verifies", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_runs_in_a_hardened_library(pieces, workshop, tmp_path, monkeypatch, verifies):
    options = added._options

    def with_sample(*arguments):
        yield ASSEMBLY
        for source in options(*arguments):
            yield source.replace("call @start_isolation", "call @announces")

    monkeypatch.setattr(added, "_options", with_sample)
    stock, hardened = workshop.library("small"), tmp_path / "hardened.so"
    rewrite(stock, hardened, options=Options(isolate=True, returns="scalar"))
    if verifies:
        verify(stock, hardened, only=("seventh",))
    *values, frames = tool("/bin/true", env={"LD_PRELOAD": str(hardened)}).split()
    assert values == ["42", "2", "0"]
    assert int(frames) > 3  # the two functions of the C, the constructor, and the loader
    symbols = tool("gdb", "-batch", "-nx", "-ex", "info functions zeroize", hardened)
    assert re.search(r"zeroize.announce\b", symbols) and re.search(r"zeroize.sample.first.frames\b", symbols)
    assert "unreached" not in symbols


def test_the_stack_of_callees_is_counted(pieces):
    assert embedded.stack_taken("sample", "count_calls") == 8
    assert embedded.stack_taken("sample", "announce") > embedded.stack_taken("sample", "sample.first.frames") > 16 * 8


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (".embed sample, nothing", "does not define nothing"),
        (".embed sample / .routine f / jmp @count_calls", "count_calls is not defined"),
        (".routine count_calls / ret / .embed sample, announce", "count_calls is defined twice"),
        (".routine f / .clobbers rax / jmp @count_calls / .embed sample", "f clobbers r10"),
    ],
)
def test_a_wrong_use_is_rejected(pieces, source, complaint):
    assembly = Assembly()
    with pytest.raises(EncodingError, match=complaint):
        assembly.add(source.replace(" / ", "\n"))
        assembly.link(0, {"c_variables": 0})


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("void f(void) { char large[600]; g(large); }", "bytes of stack"),
        ("void f(void) { g(__builtin_alloca(n)); }", "no fixed size"),
        ("void f(void) { if (n--) f(); g(0); }", "recursive"),
        ("int one = 1;", "does not start as zero"),
        ("void (*const table[])(void) = {f};", "holds a pointer"),
    ],
)
def test_what_cannot_be_embedded_fails_the_build(tmp_path, source, complaint):
    done = compile_sample(tmp_path, only=f"void f(void), g(void *); extern unsigned long n; {source}")
    assert (done.returncode, complaint in done.stderr) == (1, True)
