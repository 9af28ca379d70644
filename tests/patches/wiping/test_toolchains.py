"""The samples behave as before, and are clean, whichever compiler and linker made them."""

import itertools
from pathlib import Path

import pytest
from support.building import DRIVERS, MUSL, Toolchain, header, sample_file, tool
from support.running import (
    OLD_PROCESSORS,
    assert_clean,
    assert_no_secret,
    assert_stack_clean,
    run_both,
    uncovered,
)
from zeroize_rewrite import InputError

# Between them these have every compiler, linker, level and layout option once.
COVERING = [
    Toolchain("gcc", "gold", "-O0"),
    Toolchain("gcc", "bfd", "-O3 -flto -fno-plt -Wl,-z,pack-relative-relocs"),
    Toolchain("gcc", "mold", "-O1 -fcf-protection=full -fstack-clash-protection -fstack-protector-all -Wl,-z,now"),
    Toolchain("gcc", "bfd", "-Os -Wl,-Bsymbolic,-z,noseparate-code,-z,max-page-size=0x200000"),
    Toolchain("clang", "lld", "-O2 -flto -DNO_IFUNC -Wl,-Bsymbolic-functions"),
    Toolchain("clang", "mold", "-O0 -Wl,--hash-style=sysv", stripped=False),
    Toolchain("clang", "bfd", "-O3 -fno-plt"),
    MUSL,
]
LINKERS = ("bfd", "gold", "lld", "mold")
LEVELS = ("-O0", "-O1", "-O2", "-O3", "-Os")
LAYOUTS = (
    "-Wl,-z,now",
    "-Wl,-z,norelro",
    "-Wl,-Bsymbolic",
    "-fno-plt",
    "-fno-semantic-interposition",
    "-fno-omit-frame-pointer",
    "-fcf-protection=full",
    "-Wl,-z,max-page-size=0x200000",
    "-Wl,--hash-style=sysv",
    "-ffunction-sections -Wl,--gc-sections",
)
FULL = [
    *(
        Toolchain(compiler, linker, level)
        for compiler, linker, level in itertools.product(("gcc", "clang"), LINKERS, LEVELS)
    ),
    *(Toolchain("gcc", linker, "-O2 -flto") for linker in LINKERS if linker != "lld"),  # it cannot load gcc's plugin
    *(Toolchain("clang", linker, "-O2 -flto -DNO_IFUNC") for linker in LINKERS),
    *(Toolchain("gcc", linker, f"-O2 {layout}") for linker in LINKERS for layout in LAYOUTS),
    Toolchain("gcc", "bfd", "-O2 -mtls-dialect=gnu2"),
    Toolchain("gcc", "bfd", "-O2 -ftls-model=initial-exec"),
    Toolchain("clang", "lld", "-O2 -Wl,--no-rosegment,--icf=all"),
    Toolchain("musl-gcc", "bfd", "-O0"),
    Toolchain("musl-gcc", "bfd", "-O3 -fno-plt"),
]
TOOLCHAINS = [
    *(pytest.param(toolchain, id=str(toolchain)) for toolchain in COVERING),
    *(pytest.param(toolchain, id=str(toolchain), marks=pytest.mark.slow) for toolchain in FULL),
]
PROCESSORS = (None, *OLD_PROCESSORS)
QUICK_DEPTH_SCENARIOS = ("recursion", "alloca", "variadic", "tables", "hole", "rare_path", "through_libc", "reentry")


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
@pytest.mark.parametrize("sample", ["conventions", "linkage"])
def test_with_no_knowledge(workshop, harden, sample, toolchain):
    stock = workshop.library(sample, toolchain)
    hardened = harden(stock)
    for cpu in PROCESSORS:
        assert_stack_clean(*run_both(workshop.driver(sample, toolchain), stock, hardened.path, cpu=cpu))
    assert uncovered(hardened.report) == {}


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_with_the_header(workshop, harden, toolchain):
    stock = workshop.library("conventions", toolchain)
    hardened = harden(stock, headers=(header("conventions"),))
    for cpu in PROCESSORS:
        assert_clean(*run_both(workshop.driver("conventions", toolchain), stock, hardened.path, cpu=cpu))


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_depth_known_only_at_run_time(workshop, harden, toolchain):
    stock, driver = workshop.library("depth", toolchain), workshop.driver("depth", toolchain)
    hardened = harden(stock)
    for cpu in PROCESSORS:
        assert_stack_clean(*run_both(driver, stock, hardened.path, *QUICK_DEPTH_SCENARIOS, cpu=cpu))
    assert uncovered(hardened.report) == {}


# Debian has no C++ library for musl.
@pytest.mark.parametrize("toolchain", [param for param in TOOLCHAINS if "musl" not in param.id])
def test_unwinding(workshop, harden, toolchain):
    stock, driver = workshop.library("unwinding", toolchain), workshop.driver("unwinding")
    hardened = harden(stock, headers=(header("unwinding"),))
    for cpu in PROCESSORS:
        assert_no_secret(*run_both(driver, stock, hardened.path, cpu=cpu))


@pytest.mark.parametrize("toolchain", [Toolchain("gcc"), Toolchain("clang", flags="-O0")], ids=str)
def test_ymm_arguments_and_results(workshop, harden, toolchain):
    stock = workshop.library("vectors", toolchain, "-mavx")
    driver = workshop.program(DRIVERS / "vectors.c", stock, "-mavx")
    informed = harden(stock, headers=(header("vectors"),))
    for cpu in ["Haswell", *[None] * ("avx" in Path("/proc/cpuinfo").read_text().split())]:
        assert_stack_clean(*run_both(driver, stock, harden(stock).path, cpu=cpu))
        # A header does not say whether the library was built with AVX. Without it, the result is in rax or xmm1 too.
        for call in run_both(driver, stock, informed.path, cpu=cpu)[1].calls:
            assert call.dirty_bytes == 0
            assert set(call.dirty_registers) <= set(informed.report.entry(call.name).kept) & {"rax", "xmm1"}


@pytest.mark.parametrize("linker", LINKERS[1:])
def test_assembly(workshop, harden, linker):
    stock = workshop.library("handwritten", Toolchain(linker=linker))
    assert_stack_clean(*run_both(workshop.driver("handwritten"), stock, harden(stock).path))


def test_c_with_no_unwind_information_and_no_symbols(workshop, harden):
    stock = workshop.library("conventions", Toolchain(flags="-O2 -fno-asynchronous-unwind-tables"))
    assert_stack_clean(*run_both(workshop.driver("conventions"), stock, harden(stock).path))


@pytest.mark.parametrize(
    "flags", ["-Copt-level=3 -Clto", pytest.param("-Copt-level=0", marks=pytest.mark.slow)], ids=["release", "debug"]
)
def test_rust(workshop, harden, flags):
    def make(directory):
        output = directory / "librust.so"
        common = "--edition=2021", "--crate-type=cdylib", "-Cstrip=symbols", "-Clink-arg=-Wl,-soname,librust.so"
        tool("rustc", *common, *flags.split(), sample_file("rust.rs"), "-o", output)
        return output

    stock = workshop.once("rust", flags, make)
    hardened = harden(stock, headers=(header("rust"),))
    for cpu in PROCESSORS:
        assert_clean(*run_both(workshop.program(DRIVERS / "rust.c", stock), stock, hardened.path, cpu=cpu))


@pytest.mark.slow
def test_go_is_refused_or_left_uncovered(harden, tmp_path):
    stock = tmp_path / "libgoroutines.so"
    tool("go", "build", "-buildmode=c-shared", "-o", stock, sample_file("goroutines.go"), cwd=tmp_path)
    try:
        verdict = uncovered(harden(stock).report)["go_sum"]
    except InputError as refusal:
        verdict = str(refusal)
    assert "stack" in verdict
