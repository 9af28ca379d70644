"""Half as many words notice a signal too, wherever its frame falls."""

import pytest
from support.building import need, tool
from support.key_on_stack import library, outcome
from support.running import OLD_PROCESSORS
from zeroize_analysis.elf.image import Image
from zeroize_rewrite import rewrite
from zeroize_rewrite._core.manifest import read_manifest

# Each `at_N` can go 2 KiB deep, and takes a signal N bytes down, with the key in xmm5 and the upper halves unused.
DEPTHS = range(0, 2048, 56)
SOURCE = r"""
#define AT(n) long at_##n(const void *key, long process, long goes_deep) { \
    long result; \
    __asm__ volatile("test %4, %4; je 1f; sub $2048, %%rsp; movq $0, (%%rsp); add $2048, %%rsp; 1:" \
                     "movups (%2), %%xmm5; sub $" #n ", %%rsp; syscall; add $" #n ", %%rsp" \
                     : "=a"(result) : "a"(62L), "r"(key), "D"(process), "r"(goes_deep), "S"(10L) \
                     : "rcx", "r11", "xmm5"); \
    return result; }
#include <stdlib.h>
void *allocates(long size) { return (char *)malloc(size) + 1; }
long calls_back(long (*back)(void)) { return back() + 1; }
""" + "".join(f"AT({depth})\n" for depth in DEPTHS)
# Prints how many calls it has made, at each alignment of the stack, and how many have left the key.
CALLER = r"""
#include <alloca.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
typedef long function(const void *, long, long);
function FUNCTIONS, *functions[] = {FUNCTIONS, 0};
static const unsigned long key[2] = {0x91A2B3C4D5E6F708, 0x8172635445362718};
static void handler(int number) {}
__attribute__((noipa)) static int leaves_key(function *call, long process, int shift) {
    volatile unsigned long *top = alloca(shift), found = 0;
    for (int at = 8; at < 2000; at++) top[-at] = 0;
    call(key, process, 0);
    __asm__ volatile("pxor %%xmm5, %%xmm5" ::: "xmm5");
    for (int at = 8; at < 2000; at++) found |= top[-at] == key[0];
    return found;
}
int main(void) {
    int calls = 0, dirty = 0;
    signal(SIGUSR1, handler);
    for (function **each = functions; *each; each++)
        for (int shift = 16; shift <= 64; shift += 16) calls++, dirty += leaves_key(*each, getpid(), shift);
    printf("%d %d\n", calls, dirty);
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("sparse"), ",".join(f"at_{depth}" for depth in DEPTHS)
    stock = library(folder / "stock", "deep", SOURCE)
    flags = "-O1", f"-DFUNCTIONS={names}", f"-L{stock.parent}", "-Wl,-z,now"
    tool("gcc", *flags, "-xc", "-", "-ldeep", "-o", folder / "caller", input=CALLER)
    rewrite(stock, folder / "hard" / stock.name)
    return folder


@pytest.mark.parametrize("cpu", [None, *OLD_PROCESSORS])
def test_a_signal_at_any_depth_leaves_no_key(folder, cpu):
    under = ("qemu-x86_64", "-cpu", cpu) if cpu else ()
    need(*under[:1])
    before, after = (outcome(*under, folder / "caller", folder=folder / each) for each in ("stock", "hard"))
    assert before == (4 * len(DEPTHS),) * 2
    assert after == (4 * len(DEPTHS), 0)


def test_a_call_that_may_pass_an_allowance_keeps_the_whole_tripwire(folder):
    entries = read_manifest(Image((folder / "hard/libdeep.so").read_bytes())).entries
    sparse = {entry.real for _, entry in entries if entry.has_sparse_tripwire}
    stock = Image((folder / "stock/libdeep.so").read_bytes())
    assert {symbol.name for _, symbol in stock.exports if symbol.value in sparse} == {f"at_{n}" for n in DEPTHS}
