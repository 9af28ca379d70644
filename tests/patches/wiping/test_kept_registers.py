"""gcc keeps values in the scratch registers that it has seen a callee leave alone. The added code must do so too."""

import pytest
from support import register_pressure
from support.building import GCC, Toolchain, compile_library, tool
from support.running import uncovered

TOOLCHAINS = [
    GCC,
    Toolchain(flags="-Os"),
    Toolchain(flags="-O3 -fno-semantic-interposition -fstack-clash-protection"),
    Toolchain(flags="-O2 -flto -fno-plt -Wl,-Bsymbolic"),
    # Without the last flag clang also counts on them across the PLT, against the psABI.
    Toolchain("clang", "lld", "-O2 -mllvm -enable-ipra -Wl,-Bsymbolic"),
]
SEEDS = [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 100))]
MODES = {"default": {}, "distrust": {"distrust_hints": True}, "every function": {"every_function": True}}
WINDOWS_RECURSION = """
    __attribute__((ms_abi)) long triangle(long n) {
        volatile long kept = n;
        return n ? triangle(n - 1) + kept : 0;
    }"""
WINDOWS_CALLER = """
    #include <stdio.h>
    __attribute__((ms_abi)) long triangle(long);
    int main(void) {
        register long rsi __asm__("rsi") = 11, rdi __asm__("rdi") = 12;
        register double xmm9 __asm__("xmm9") = 13;
        __asm__ volatile("" : "+r"(rsi), "+r"(rdi), "+x"(xmm9));
        long sum = triangle(4);
        __asm__ volatile("" : "+r"(rsi), "+r"(rdi), "+x"(xmm9));
        return printf("%ld %ld %ld %g", sum, rsi, rdi, xmm9) < 0;
    }"""


def built(workshop, source, main, toolchain=GCC):
    def make(directory):
        (directory / "kept.c").write_text(source)
        library = compile_library(directory / "kept.c", directory / "libkept.so", toolchain)
        program = directory / "main"
        tool("gcc", "-O2", "-xc", "-", f"-L{directory}", "-lkept", "-Wl,-z,now", "-o", program, input=main)
        return library, program

    return workshop.once("kept", (source, toolchain), make)


def output(program, library):
    return tool(program, env={"LD_LIBRARY_PATH": str(library.parent)})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", SEEDS)
def test_values_in_scratch_registers_survive_the_librarys_own_calls(workshop, harden, seed, mode):
    toolchain = TOOLCHAINS[seed % len(TOOLCHAINS)]
    stock, program = built(workshop, register_pressure.library(seed), register_pressure.MAIN, toolchain)
    hardened = harden(stock, returns="scalar", **MODES[mode])
    assert output(program, hardened.path) == output(program, stock) != ""
    if mode != "every function":
        assert uncovered(hardened.report) == {}


def test_a_recursive_windows_function_keeps_what_it_never_wrote(workshop, harden):
    stock, program = built(workshop, WINDOWS_RECURSION, WINDOWS_CALLER)
    hardened = harden(stock)
    assert hardened.report.entry("triangle").trampoline is not None
    assert output(program, hardened.path) == output(program, stock) == "10 11 12 13"
