"""A function whose stack arguments are read in a roundabout way still gets them, and each check can tell by itself."""

import sys

import pytest
from msgspec.structs import replace
from support.assembling import assemble, export, function, pop, push
from support.building import tool
from zeroize_analysis.program.pipeline import analyse
from zeroize_rewrite import Options, VerificationError, rewrite, verify
from zeroize_rewrite._cli import main
from zeroize_rewrite._core.plan import analysed, cross_check

PUSH, POP = push("rbx"), pop("rbx")
ROOM, BACK = "sub rsp, 24; .cfi_adjust_cfa_offset 24", "add rsp, 24; .cfi_adjust_cfa_offset -24; ret"
# Each returns its seventh argument, by way of `helper` if it has one.
WAYS = {
    "in rax": (f"mov rax, rsp; {PUSH}; call helper; {POP}; ret", "mov rax, [rax+8]; ret"),
    "two calls down": (
        f"mov r10, rsp; {PUSH}; call helper; {POP}; ret",
        "call 1f; ret; 1: mov rax, [r10+8]; ret",
    ),
    "in rbx": (f"{PUSH}; mov rbx, rsp; call helper; {POP}; ret", "mov rax, [rbx+16]; ret"),
    "the frame pointer": (f"{push('rbp')}; mov rbp, rsp; call helper; {pop('rbp')}; ret", "mov rax, [rbp+16]; ret"),
    "as an argument": (f"{PUSH}; mov rdi, rsp; call helper; {POP}; ret", "add rdi, 16; mov rax, [rdi]; ret"),
    "from a variable": (f"{ROOM}; mov rdi, rsp; call helper; {BACK}", "mov rax, [rdi+32]; ret"),
    "across the frame": (f"{PUSH}; call helper; {POP}; ret", "mov rax, [rsp+24]; ret"),
    "on one path": (
        f"mov rax, rsp; {PUSH}; call helper; {POP}; ret",
        "test rsp, rsp; jnz 1f; mov rax, rsi; 1: mov rax, [rax+8]; ret",
    ),
    "after paths meet": ("mov rax, rsp; test rsp, rsp; jnz 1f; mov rax, rsi; 1: mov rax, [rax+8]; ret", None),
    "in a vector register": ("movq xmm5, rsp; movq rax, xmm5; mov rax, [rax+8]; ret", None),
    "in a global": ("mov [rip+cell], rsp; mov rax, [rip+cell]; mov rax, [rax+8]; ret", None),
    "in a slot, for a callee": (
        f"mov rax, rsp; {ROOM}; mov [rsp+8], rax; xor eax, eax; call helper; {BACK}",
        "mov rax, [rsp+16]; mov rax, [rax+8]; ret",
    ),
    "in a slot that is indexed": (
        "mov rax, rsp; and rsp, -64; sub rsp, 64; xor ecx, ecx; mov [rsp+rcx], rax; mov rdx, [rsp]; mov rax, [rdx+8];"
        " mov rsp, rdx; ret",
        None,
    ),
    "with the index added first": ("and edi, 0; lea rax, [rsp+rdi*8]; mov rax, [rax+8]; ret", None),
}
CALL = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).f(1, 2, 3, 4, 5, 6, 42))"


def library(tmp_path, way):
    body, helper = WAYS[way]
    return assemble(
        tmp_path / "libf.so", export("f", body), function("helper", helper or "ret"), ".data; cell: .quad 0"
    )


def seventh(path):
    return tool(sys.executable, "-c", CALL, path).strip()


@pytest.fixture
def without_angr(monkeypatch):
    monkeypatch.setattr(cross_check, "MOST_CODE_UNASKED", 0)


@pytest.fixture
def miscounting(monkeypatch):
    """The analysis then takes each function to read no stack argument."""

    def faulty(*arguments, **keywords):
        program, none = analyse(*arguments, **keywords), {"hidden_arguments": None, "indexes_frame": None}
        functions = {at: replace(each, stack_arguments=0, **none) for at, each in program.functions.items()}
        return replace(program, functions=functions)

    monkeypatch.setattr(analysed, "analyse", faulty)


@pytest.mark.parametrize("way", WAYS)
def test_the_analysis_alone_sees_it(tmp_path, way, without_angr, without_real_code):
    stock = library(tmp_path, way)
    assert rewrite(stock, tmp_path / "copy.so").entry("f").trampoline
    assert seventh(tmp_path / "copy.so") == seventh(stock) == "42"


def test_without_any_check_the_copy_is_wrong_and_verify_says_so(tmp_path, miscounting, without_angr, without_real_code):
    stock = library(tmp_path, "in rax")
    rewrite(stock, tmp_path / "copy.so")
    assert seventh(tmp_path / "copy.so") != "42"
    with pytest.raises(VerificationError, match="uses 8 bytes of stack arguments, not 0"):
        verify(stock, tmp_path / "copy.so")


@pytest.mark.parametrize("way", ["in rax", "two calls down", "in rbx", "the frame pointer", "as an argument"])
def test_the_cross_check_alone_sees_it(tmp_path, way, miscounting, without_real_code):
    report = rewrite(library(tmp_path, way), tmp_path / "copy.so")
    assert ("f", "a read of its stack arguments") in [(each.function, each.what) for each in report.cross_check.adopted]
    assert seventh(tmp_path / "copy.so") == "42"


@pytest.mark.parametrize("way", WAYS)
def test_the_run_of_the_real_code_alone_sees_it(tmp_path, way, miscounting, without_angr):
    report = rewrite(library(tmp_path, way), tmp_path / "copy.so")
    (difference,) = report.real_code.corrected
    assert difference.startswith("f: ") and "stack arguments" in difference
    assert seventh(tmp_path / "copy.so") == "42"


def test_that_run_needs_no_call_that_returns(tmp_path, miscounting, without_angr):
    stock = assemble(tmp_path / "libf.so", export("f", "mov rax, [rsp+8]; jmp 1f; 1: vpxor ymm0, ymm0, ymm0; ret"))
    run = rewrite(stock, tmp_path / "copy.so").real_code
    assert (run.tried, run.returned, len(run.corrected)) == (1, 0, 1)


def test_a_wrong_declaration_ends_the_rewrite(tmp_path, miscounting, without_angr, capsys):
    (tmp_path / "policy.toml").write_text('version = 1\n[[function]]\nmatch = "f"\nstack_bytes = 0')
    stock, output = library(tmp_path, "in rax"), tmp_path / "copy.so"
    assert main([str(stock), "-o", str(output), "--policy", str(tmp_path / "policy.toml")]) == 3
    assert "uses 8 bytes of stack arguments" in capsys.readouterr().err and not output.exists()


@pytest.mark.parametrize(
    "body",
    [
        "mov rax, rsp; and rsp, -64; sub rsp, 64; mov [rsp+8], rax; call leaf; mov rsp, [rsp+8]; ret",
        f"{ROOM}; mov rdi, rsp; call copies_a_page; {BACK}",
        f"{push('rbp')}; mov rbp, rsp; call saves_rbp; {pop('rbp')}; ret",
    ],
    ids=["saved rsp", "a callee for larger objects", "a frame pointer that is only saved"],
)
def test_ordinary_uses_of_the_frame_keep_their_count(tmp_path, body):
    reads = "; ".join(f"add rax, [rdi+{at}]" for at in range(0, 128, 8))
    helpers = {"leaf": "ret", "copies_a_page": f"test rsp, rsp; jnz 1f; {reads}; 1: ret"}
    helpers["saves_rbp"] = "mov [rsp-8], rbp; xor ebp, ebp; mov rbp, [rsp-8]; ret"
    stock = assemble(tmp_path / "libf.so", export("f", body), *(function(*pair) for pair in helpers.items()))
    assert rewrite(stock, dry_run=True).entry("f").stack_arguments == 0


KEEPS_A_REGISTER = """
    #include <stdio.h>
    #include <string.h>
    struct wide { long word[4]; };
    __attribute__((noinline)) static long pick(long n, struct wide all) { return all.word[n]; }
    __attribute__((noinline)) long call(long n, long kept) {
        char path[5000];
        snprintf(path, sizeof path, "%ld", kept);
        kept = strlen(path);
        return pick(n, (struct wide){{n, 2 * n, 39 * n / 2, 7}}) + kept;
    }
    int main(int count, char **unused) { printf("%ld", call(1 + count, 123)); }"""


def test_a_caller_with_a_large_frame_may_keep_a_register(tmp_path):
    tool("gcc", "-O2", "-xc", "-", "-o", tmp_path / "stock", input=KEEPS_A_REGISTER)
    report = rewrite(tmp_path / "stock", tmp_path / "copy", Options(entries=["pick"]))
    assert [entry.grade for entry in report.entries] == ["bounded"]
    assert tool(tmp_path / "copy") == tool(tmp_path / "stock") == "42"
