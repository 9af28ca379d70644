"""The result registers of modules for Python, Node and Java."""

import ctypes

import pytest
from support.building import tool
from zeroize_analysis.elf.image import Image
from zeroize_patches.x86_64.abi import SCALAR
from zeroize_rewrite import rewrite
from zeroize_rewrite._core.knowledge.hosts import find_host
from zeroize_rewrite._core.knowledge.policy import RETURNS

# `method` leaves a value in xmm0 and rdx, as crypto code does.
METHOD = """static long method(long x) {
    __asm__ volatile("movq %0, %%xmm0; mov %0, %%rdx" :: "r"(x) : "xmm0", "rdx");
    return x;
}
"""
PYTHON = METHOD + "void *PyInit_m(void) { return method; }\n"
NODE = METHOD + "void *napi_register_module_v1(void) { return method; }\n"
JAVA = METHOD + "void *table = method; int JNI_OnLoad(void) { return 0x10006; }\n"


@pytest.fixture
def module(tmp_path):
    def module(text, *flags):
        tool(
            "gcc",
            "-O2",
            "-shared",
            "-fPIC",
            "-xc",
            "-",
            "-Wl,--no-as-needed",
            *flags,
            "-o",
            tmp_path / "m.so",
            input=text,
        )
        return tmp_path / "m.so"

    return module


def test_a_method_keeps_no_register_but_other_exports_do(module):
    other = "double other(double x) { return x / 3; }"
    assert rewrite(module(PYTHON.replace("PyInit_m", "start") + other), dry_run=True).entry("method").kept
    report = rewrite(module(PYTHON + other), dry_run=True)
    assert report.settings.profile == report.entry("method").results_from == "Python module profile"
    assert (report.entry("method").kept, report.entry("other").kept) == ([], ["xmm0"])


def test_a_java_method_may_return_a_double(module, tmp_path):
    report = rewrite(module(JAVA + "double Java_a_b(double x) { return x / 4; }"), tmp_path / "hardened.so")
    function = ctypes.CDLL(tmp_path / "hardened.so").Java_a_b
    function.restype = ctypes.c_double
    assert function(ctypes.c_double(1)) == 0.25
    assert (report.entry("method").kept, report.entry("Java_a_b").kept) == ([], ["xmm0"])


@pytest.mark.parametrize(
    ("text", "flags", "results"),
    [
        (PYTHON, ["-lm"], SCALAR),
        (NODE, [], SCALAR),
        (NODE, ["-lstdc++"], RETURNS["pair"]),
        (PYTHON, ["-lgmp"], None),
        (PYTHON + "extern int PyCapsule_New(); void *capsule = PyCapsule_New;", [], None),
        (PYTHON + "extern int PyFloat_FromDouble(); void *real = PyFloat_FromDouble;", [], None),
        (NODE + "extern int _ZN2v89CFunctionC1Ev(); void *fast = _ZN2v89CFunctionC1Ev;", [], None),
        (JAVA + 'char signature[] = "(J)I";', [], SCALAR),
        (JAVA + 'char signature[] = "(J)D";', [], None),
    ],
)
def test_what_is_said_of_functions_reached_by_pointer(module, text, flags, results):
    assert find_host(Image(module(text, *flags).read_bytes())).by_pointer == results


def test_cffi_hands_out_functions_that_may_return_a_struct(module):
    table = """
        struct two { long a, b; };
        static struct two direct(long x) { return (struct two){x, 2 * x}; }
        struct { char *name; void *method; long kind; void *direct; } globals[] = {{"pair", method, 27, direct}};
        char backend[] = "_cffi_backend";"""
    report = rewrite(module(PYTHON + table), dry_run=True)
    assert (report.entry("method").kept, report.entry("direct").kept) == ([], ["rax", "rdx"])
