"""Single functions in assembly, each with the fact that the analysis must find."""

import pytest
from support.building import tool
from zeroize_rewrite import Options, rewrite

RED_ZONE = 128
DEEP = """deep: .cfi_startproc; sub rsp, 3000; .cfi_def_cfa_offset 3008
    add rsp, 3000; .cfi_def_cfa_offset 8; ret; .cfi_endproc"""


@pytest.fixture
def entry_of(tmp_path):
    def entry_of(body, rest="", name="f", **options):
        function = f".globl f; .type f, @function; f: .cfi_startproc; {body}; .cfi_endproc"
        source = f".intel_syntax noprefix; .text; {function}; .p2align 8; {rest}\n"
        tool("gcc", "-shared", "-Wl,-z,noexecstack,-z,now", "-xassembler", "-", "-o", tmp_path / "f.so", input=source)
        return rewrite(tmp_path / "f.so", options=Options(**options), dry_run=True).entry(name)

    return entry_of


@pytest.mark.parametrize(
    ("body", "frame"),
    [
        ("mov [rsp-8], rdi; ret", 0),
        ("push rbp; mov rbp, rsp; and rsp, -32; sub rsp, 64; leave; ret", 8 + 31 + 64),
        ("push rbp; mov rbp, rsp; mov spl, 0; leave; ret", 8 + 255),
        (
            "lea r11, [rsp-32768]; 1: sub rsp, 4096; or qword ptr [rsp], 0; cmp rsp, r11; jne 1b; add rsp, 32768; ret",
            32768,
        ),
        ("mov r11, rsp; and r11, 31; add r11, 512; sub rsp, r11; add rsp, r11; ret", 31 + 512),
        ("mov rax, rsp; sub rsp, 256; mov [rsp+8], rax; xor eax, eax; mov rsp, [rsp+8]; ret", 256),
        ("mov [rsp-1000], rdi; ret", 1000 - RED_ZONE),
    ],
)
def test_the_bound_of_a_frame(entry_of, body, frame):
    entry = entry_of(body)
    assert (entry.grade, entry.bound) == ("bounded", 8 + frame + RED_ZONE)


@pytest.mark.parametrize(
    "lowering", ["sub rsp, rdi", "mov rax, rsp; sub rax, rdi; mov rsp, rax", "1: sub rsp, 64; dec edi; jne 1b"]
)
def test_a_computed_frame_is_tracked_even_just_before_the_return(entry_of, lowering):
    entry = entry_of(f"push rbp; mov rbp, rsp; {lowering}; mov [rsp], rsi; leave; ret")
    assert (entry.grade, entry.bound) == ("tracked", None)


@pytest.mark.parametrize(("branch", "bound"), [("call rax; ret", 3144), ("jmp rax", 3136)])
def test_a_table_of_offsets_may_hold_functions(entry_of, branch, bound):
    body = f"lea rdx, [rip+table]; movsxd rax, dword ptr [rdx+rdi*4]; add rax, rdx; {branch}"
    rest = f".globl exported; .protected exported; exported: {DEEP}; .section .rodata; table: .long deep - table"
    assert entry_of(body, rest).bound == bound


def test_an_empty_cold_part_is_not_followed_into_the_next_function(entry_of):
    body = "push rbx; .cfi_def_cfa_offset 16; cmp edi, 5; ja deep; pop rbx; .cfi_def_cfa_offset 8; ret"
    assert entry_of(body, DEEP).bound == 16 + RED_ZONE


def test_an_unwind_rule_written_too_early_does_not_end_the_function(entry_of):
    body = "push rbx; .cfi_def_cfa_offset 16; call leaf; .cfi_def_cfa_offset 8; pop rbx; jmp deep"
    assert entry_of(body, f"leaf: ret; .p2align 8; {DEEP}").bound == 8 + 3000 + RED_ZONE


@pytest.mark.parametrize(
    ("body", "size"),
    [
        ("mov rax, [rsp+24]; ret", 24),
        (
            "lea r10, [rsp+8]; and rsp, -32; push [r10-8]; push r10; mov rax, [r10+8]; pop r10; lea rsp, [r10-8]; ret",
            16,
        ),
        ("mov rax, [rsp+rdi*8+8]; ret", None),
        ("lea rax, [rsp+8]; mov [rdi], rax; ret", None),
        ("mov rdi, rsp; jmp deep", None),
        ("jmp rdi", None),
    ],
)
def test_stack_arguments(entry_of, body, size):
    assert entry_of(body, DEEP).stack_arguments == size


def test_a_register_that_only_an_import_wrote_is_no_result(entry_of):
    assert entry_of("jmp strlen@PLT").kept == ["rax"]
    assert entry_of("jmp anything@PLT").kept == ["rax", "rdx", "xmm0", "xmm1", "st0", "st1"]


def test_a_named_entry_that_no_pointer_leads_to_is_not_claimed(entry_of):
    entry = entry_of("call deep; ret", f".type deep, @function; {DEEP}", "deep", entries=["deep"])
    assert (entry.grade, entry.trampoline) == ("uncovered", None)


@pytest.mark.parametrize("name", ["getcontext", "swapcontext"])
def test_an_entry_point_that_runs_a_fibre_does_not_hold_its_signals(entry_of, name):
    body, options = f"push rax; call {name}@PLT; pop rcx; ret", {"isolate": True}
    assert "fibre" in entry_of(body, **options).not_isolated
    assert entry_of(body, **options, protection_keys="off").isolated


def test_every_pointer_to_a_function_is_aligned(workshop, harden):
    """C++ takes an odd pointer to a member function for a virtual one."""
    trampolines = [entry.trampoline for entry in harden(workshop.library("conventions")).report.entries]
    assert {trampoline % 8 for trampoline in trampolines if trampoline} == {0}


def test_instructions_that_are_too_new_for_capstone_are_no_gap(entry_of):
    vsha512rnds2, xsha512 = ".byte 0xc4, 0xe2, 0x7f, 0xcb, 0xc1", ".byte 0xf3, 0x0f, 0xa6, 0xe0"
    entry = entry_of(f"{vsha512rnds2}; {xsha512}; jmp deep", DEEP)
    assert (entry.grade, entry.bound) == ("bounded", 8 + 3000 + RED_ZONE)


@pytest.mark.parametrize(("other_path", "is_gap"), [("mov r11d, 1; jmp 1f", False), ("ret", True)])
def test_a_part_with_its_own_unwind_record_is_judged_with_its_function(entry_of, other_path, is_gap):
    part = "part: .cfi_startproc; xor eax, eax; 1: and eax, r11d; ret; .cfi_endproc"
    assert (entry_of(f"test edi, edi; jz part; {other_path}", part).grade == "uncovered") == is_gap
