"""angr's call graph, and what a rewrite does where it differs from the analysis."""

import dataclasses
import json
import os
import pickle
import re
import sys

import pytest
from msgspec.structs import replace
from support.building import GCC, Toolchain, tool
from support.installed import INSTALLED
from zeroize_analysis.cross_check.adoption import adopt
from zeroize_analysis.cross_check.comparison import excesses
from zeroize_analysis.cross_check.run import second_opinion
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.program.pipeline import analyse
from zeroize_rewrite import Options, VerificationError, rewrite
from zeroize_rewrite._cli import main
from zeroize_rewrite._core.plan import analysed, cross_check, depths

NAMED = Toolchain(stripped=False)
BUILDS = [
    ("depth", GCC),
    ("depth", Toolchain("clang", "lld", "-O2 -fstack-clash-protection")),
    ("conventions", GCC),
    ("emulated", Toolchain(flags="-O0 -fno-plt")),
    ("handwritten", GCC),
    ("linkage", GCC),
    ("unwinding", GCC),
]


def both(path):
    image = Image(path.read_bytes())
    frames = UnwindTables(image)
    program = analyse(image, frames)
    return program, second_opinion(image, frames, program)


def with_function(program, function):
    return replace(program, functions={**program.functions, function.address: function})


def named(program, name):
    (address,) = (at for at, each in program.names.items() if each.partition(".")[0] == name)
    return program.functions[address]


def assert_agreement(program, opinion):
    assert adopt(program, opinion) == (program, ())
    walked = [function for function in program.functions.values() if not function.lost]
    assert not [excess for function in walked for excess in excesses(function, opinion.frames[function.address])]


@pytest.fixture
def stock(workshop):
    return workshop.library("emulated", NAMED)


@pytest.fixture
def sabotage(monkeypatch):
    """`sabotage(name, change)` makes the analysis give `change(function)` for the function of that name."""

    def sabotage(name, change):
        def faulty(*arguments, **keywords):
            program = analyse(*arguments, **keywords)
            return with_function(program, change(named(program, name)))

        monkeypatch.setattr(analysed, "analyse", faulty)

    return sabotage


@pytest.fixture
def assembled(tmp_path):
    def assembled(source):
        """A label such as `f_one:`, alone on its line, begins an exported function."""
        lines = [
            f".globl {line[:-1]}; .type {line[:-1]}, @function; {line}" if re.fullmatch(r"f_\w+:", line) else line
            for line in map(str.strip, source.strip().splitlines())
        ]
        text = "\n".join([".intel_syntax noprefix", *lines, '.section .note.GNU-stack,"",@progbits\n'])
        tool("gcc", "-shared", "-xassembler", "-", "-Wl,-z,now", "-o", tmp_path / "libasm.so", input=text)
        return tmp_path / "libasm.so"

    return assembled


@pytest.mark.parametrize(("sample", "toolchain"), BUILDS, ids=str)
def test_deleting_any_one_direct_call_is_caught(workshop, sample, toolchain):
    library = workshop.library(sample, toolchain)
    (program, opinion), image = both(library), Image(library.read_bytes())
    assert_agreement(program, opinion)
    # For an IFUNC's PLT entry the analysis takes every other PLT entry as a possible target. Those are no real edges.
    functions = [f for at, f in program.functions.items() if not f.lost and image.section_name_at(at) != ".plt"]
    direct = [(function, call) for function in functions for call in function.calls if call.route != "pointer"]
    assert len(direct) >= 3
    for function, call in direct:
        lacking = replace(function, calls=tuple(other for other in function.calls if other is not call))
        mended, adopted = adopt(with_function(program, lacking), opinion)
        assert [(each.function, each.what.address) for each in adopted] == [(function.address, call.address)]
        if mended.functions[function.address].lost:  # below a frame whose size is computed
            assert function.marked_writes
            continue
        (back,) = (each for each in mended.functions[function.address].calls if each.address == call.address)
        assert replace(back, depth=call.depth, on_every_path=call.on_every_path) == replace(
            call, format_may_go_deep=any("printf" in name or "scanf" in name for name in call.imports)
        )
        assert back.depth.total == call.depth.total


def test_the_report_gives_both_bounds(stock, harden):
    report = harden(stock).report
    check, entry = report.cross_check, report.entry("deep_for_one_key")
    assert check.engine.startswith("angr ") and not check.not_run and not check.adopted
    assert check.confirmed_calls == check.calls > 0
    assert entry.second_bound == entry.bound > 0 and entry.unfollowed is None
    followed = [each for each in report.entries if each.bound and not each.unfollowed]
    assert [each.second_bound for each in followed] == [each.bound for each in followed]
    recursive = report.entry("deep_in_recursion")
    assert recursive.second_bound is None and recursive.unfollowed.startswith("recursion at 0x")


def test_an_adopted_edge_is_wiped_for(stock, harden, sabotage, monkeypatch, tmp_path, capsys):
    right = harden(stock).report.entry("deep_for_one_key")
    sabotage("deep_for_one_key", lambda function: replace(function, calls=()))
    assert main([str(stock), "--dry-run", "--report", str(tmp_path / "r.json")]) == 0
    assert "adopted from it" in capsys.readouterr().out
    report = json.loads((tmp_path / "r.json").read_text())
    (entry,) = (each for each in report["entries"] if each["name"] == right.name)
    assert (entry["bound"], entry["reserve"], entry["tracked"]) == (right.bound, right.reserve, right.tracked)
    assert any(each["what"].startswith("a call to deeper") for each in report["cross_check"]["adopted"])
    monkeypatch.setattr(cross_check, "MOST_CODE_UNASKED", 0)
    assert rewrite(stock, dry_run=True).entry(right.name).bound < right.bound


def test_a_call_wrongly_taken_never_to_return_is_revived(stock):
    program, opinion = both(stock)
    function = named(program, "deep_for_one_key")
    cut = replace(
        function, calls=tuple(replace(c, returns=False) for c in function.calls), returns_at=(), returns=False
    )
    mended = adopt(with_function(program, cut), opinion)[0].functions[function.address]
    assert (mended.calls, mended.returns_at, mended.returns) == (function.calls, function.returns_at, True)


def test_never_returns_needs_a_proof_of_the_second_walks_own(assembled):
    program, opinion = both(assembled("f_one:\njmp rdi"))
    function = replace(named(program, "f_one"), returns=False, calls=())
    mended, adopted = adopt(with_function(program, function), opinion)
    assert mended.functions[function.address].returns and adopted[0].what.reason == "a path that may return"


def test_the_second_walk_finds_a_cold_label_by_itself(assembled, monkeypatch):
    monkeypatch.setattr("zeroize_analysis.x86_64.labels.Labels._labels_in", lambda self, run: [])
    monkeypatch.setattr("zeroize_analysis.program.builder.ProgramBuilder._missed_code", lambda self, summary: None)
    library = assembled("""
        f_goto:
            .cfi_startproc; push rbx; .cfi_adjust_cfa_offset 8; lea rbx, [rip + table]; jmp [rbx + rdi * 8]
            hot: pop rbx; ret; .cfi_endproc
        cold:
            .cfi_startproc; .cfi_def_cfa_offset 16; mov rdi, [rsp + 16]; call leaf; jmp [rbx]; .cfi_endproc
        leaf:
            ret
        .section .data.rel.ro; table: .quad hot, cold""")
    adopted = adopt(*both(library))[1]
    assert {each.what.reason.split(" to ")[0] for each in adopted} == {"a call", "a read of its stack arguments"}


def one_byte_less_frame(function):
    return replace(function, depth=function.depth.plus(-1))


def one_byte_higher_calls(function):
    return replace(function, calls=tuple(replace(call, depth=call.depth.plus(-1)) for call in function.calls))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [("deeper", one_byte_less_frame, "its frame"), ("deep_for_one_key", one_byte_higher_calls, "depth of its call")],
)
def test_a_depth_one_byte_too_low_ends_the_rewrite(stock, sabotage, tmp_path, capsys, name, change, words):
    sabotage(name, change)
    assert main([str(stock), "-o", f"{tmp_path}/"]) == 3
    error = capsys.readouterr().err
    assert f"disagree on {name}" in error and words in error and not [*tmp_path.iterdir()]
    (tmp_path / "policy.toml").write_text(f'version = 1\n[[function]]\nmatch = "{name}*"\ndepth = 50000')
    assert main([str(stock), "--dry-run", "--policy", str(tmp_path / "policy.toml")]) == 0
    assert main([str(stock), "--dry-run", "--only", "eighth"]) == 0


def test_a_wrong_sum_of_right_frames_ends_the_rewrite(stock, monkeypatch):
    right = depths.find_bounds

    def faulty(*arguments):
        return {
            at: dataclasses.replace(b, size=b.size - 8) if hasattr(b, "size") else b
            for at, b in right(*arguments).items()
        }

    monkeypatch.setattr(depths, "find_bounds", faulty)
    with pytest.raises(VerificationError, match="angr's graph has a bound of"):
        rewrite(stock, dry_run=True)


@pytest.mark.parametrize(
    "instruction",
    ["sha256rnds2 xmm1, xmm2", "vaesenc ymm1, ymm2, ymm3", "vpaddq zmm1, zmm2, zmm3", "rdrand rax", "pause", "syscall"],
)
def test_angr_goes_on_past_what_it_cannot_lift(assembled, instruction):
    program, opinion = both(
        assembled(f"""
        f_outer:
            push rbx; call inner; call leaf; pop rbx; ret
        inner:
            {instruction}; sub rsp, 1000; {instruction}; call leaf; add rsp, 1000; ret
        leaf:
            ret""")
    )
    assert_agreement(program, opinion)
    outer = opinion.frames[named(program, "f_outer").address]
    inner = opinion.frames[min(outer.edges).target]
    assert (len(outer.edges), [*inner.edges.values()], outer.unfollowed | inner.unfollowed) == (2, [1008], set())


@pytest.mark.parametrize(
    ("body", "depth"),
    [
        ("push rbp; mov rbp, rsp; and rsp, -32; sub rsp, 64; leave", 16 + 31 + 64 + 128),
        ("mov [rsp - 400], rdi", 8 + 400),
        (
            "lea r11, [rsp - 32768]; 1: sub rsp, 4096; or dword ptr [rsp], 0; cmp rsp, r11; jne 1b; add rsp, 32768",
            32904,
        ),
    ],
    ids=["aligned", "below the red zone", "probed"],
)
def test_the_second_walk_counts_what_angrs_own_tracker_does_not(assembled, body, depth):
    program, opinion = both(assembled(f"f_one:\n{body}; ret"))
    frame = opinion.frames[named(program, "f_one").address]
    assert (frame.depth, frame.unfollowed) == (depth, set())


def test_the_first_value_of_a_writable_pointer_is_not_believed(assembled):
    library = assembled("""
        f_call:
            push rbx; call [rip + chosen]; pop rbx; ret
        f_choose:
            lea rax, [rip + fast]; mov [rip + chosen], rax; ret
        plain:
            ret
        fast:
            sub rsp, 1000; mov [rsp], rdi; add rsp, 1000; ret
        .data; chosen: .quad plain""")
    report = rewrite(library, dry_run=True)
    entry = report.entry("f_call")
    assert (entry.second_bound, entry.bound) == (152, 1152)
    assert f"at {entry.address + 1:#x}" in entry.unfollowed
    assert (entry.address + 1, "f_call") in [(each.address, each.function) for each in report.cross_check.unfollowed]


def test_running_on_into_the_next_function_is_settled_by_the_unwind_table(assembled):
    library = assembled("""
        f_check:
            .cfi_startproc; test edi, edi; jz 1f; ret
            1: push rax; .cfi_adjust_cfa_offset 8; call vendor_panic@PLT; .cfi_endproc
        f_next:
            .cfi_startproc; sub rsp, 5000; .cfi_adjust_cfa_offset 5000; add rsp, 5000; .cfi_adjust_cfa_offset -5000
            ret; .cfi_endproc""")
    report = rewrite(library, dry_run=True)
    (settled,) = report.cross_check.settled
    assert (settled.function, settled.what) == ("f_check", "the unwind table ends the function at this call")
    assert report.entry("f_check").second_bound == report.entry("f_check").bound


def switch(cases):
    """A switch over three cases, with a `.cold` part. The table's words are given."""
    return f"""
        f_switch:
            .cfi_startproc; cmp edi, 2; ja cold; mov edi, edi; lea rdx, [rip + table]
            movsxd rax, dword ptr [rdx + rdi * 4]; add rax, rdx; jmp rax
            one: mov eax, 1; ret
            two: mov eax, 0xc35050; ret; .cfi_endproc
        cold:
            .cfi_startproc; push rax; .cfi_adjust_cfa_offset 8; call abort@PLT; .cfi_endproc
        other:
            .cfi_startproc; inc eax; middle: ret; .cfi_endproc
        .section .rodata; table: .long {", ".join(f"{case} - table" for case in cases)}"""


def test_a_case_in_a_cold_part_is_no_tail_call(assembled):
    program, opinion = both(assembled(switch(["one", "two", "cold"])))
    assert_agreement(program, opinion)
    frame = opinion.frames[named(program, "f_switch").address]
    assert len(frame.returns_at) == 2 and not frame.unfollowed


@pytest.mark.parametrize(("case", "where"), [("two + 1", "inside an instruction"), ("middle", "of another function")])
def test_a_case_that_cannot_be_one_is_settled(assembled, case, where):
    program, opinion = both(assembled(switch(["one", "two", case])))
    assert_agreement(program, opinion)
    (settled,) = opinion.frames[named(program, "f_switch").address].ruled_out
    assert settled.reason.endswith(where)


def test_large_code_is_checked_only_on_request(assembled, capsys):
    library = assembled(f"f_one:\nmov [rsp - 8], rdi; ret; .fill {1 << 20}, 1, 0")
    report = rewrite(library, dry_run=True)
    assert "--cross-check" in report.cross_check.not_run and report.entry("f_one").second_bound is None
    assert main([str(library), "--dry-run", "--cross-check"]) == 0
    assert "cross-check: angr's graph goes no deeper in 1 function" in capsys.readouterr().out


def test_a_failure_of_angr_is_never_silent(stock, monkeypatch, capsys):
    both(stock)  # which imports angr as a rewrite does
    monkeypatch.setattr("zeroize_analysis.cross_check.recovery.recover", lambda *arguments: {}["anything"])
    assert main([str(stock), "--dry-run"]) == 0
    assert "cross-check: not run, since angr failed on this file (KeyError)" in capsys.readouterr().out
    with pytest.raises(VerificationError, match="angr failed"):
        rewrite(stock, options=Options(cross_check=True), dry_run=True)


class Planted:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_file_in_the_temporary_folder_is_unpickled(stock, tmp_path):
    shared, sign = tmp_path / "shared", tmp_path / "unpickled"
    shared.mkdir()
    python = "env", f"TMPDIR={shared}", sys.executable
    tool(*python, "-c", "import pyvex")
    (cache,) = shared.iterdir()
    cache.write_bytes(pickle.dumps(Planted(sign)))
    assert "angr's graph goes no deeper" in tool(*python, "-m", "zeroize_rewrite", stock, "--dry-run")
    assert not sign.exists() and [*shared.iterdir()] == [cache]
    tool(*python, "-c", "import contextlib\nwith contextlib.suppress(TypeError): import pyvex")
    assert sign.exists()


def is_checked_unasked(path):
    return (
        path.exists() and sum(b - a for a, b in Image(path.read_bytes()).code_ranges) <= cross_check.MOST_CODE_UNASKED
    )


@pytest.mark.slow
def test_no_false_alarm_on_real_libraries():
    paths = [each.path for each in INSTALLED.values() if is_checked_unasked(each.path)]
    assert len(paths) > 10
    for path in paths:
        assert_agreement(*both(path))
