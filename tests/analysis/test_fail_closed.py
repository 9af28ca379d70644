"""What the analysis cannot follow takes the safe side, or is named with its address."""

import pytest
from support.assembling import assemble, export, function, pop, push
from support.building import tool
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.program.bounds import Bounded, find_bounds
from zeroize_analysis.program.pipeline import analyse
from zeroize_analysis.program.reach import Assumptions, find_reach
from zeroize_analysis.program.unexplained import NOT_FUNCTIONS, UNREACHED, UNUSED
from zeroize_rewrite import rewrite

DEPTH = 3000
APX_ADD = ".byte 0xd5, 0x58, 0x01, 0xc8"  # add r16, r17
APX_PUSH2 = ".byte 0x62, 0xf4, 0x64, 0x18, 0xff, 0xf0"
FRAME = f"sub rsp, {DEPTH}; .cfi_adjust_cfa_offset {DEPTH}; add rsp, {DEPTH}; .cfi_adjust_cfa_offset -{DEPTH}"
PUSH, POP = push("rbx"), pop("rbx")


DEEP = function("deep", f"{FRAME}; ret")


class Analysed:
    def __init__(self, path):
        image = Image(path.read_bytes())
        self.at = {symbol.name: symbol.value for symbol in image.local_symbols}
        self.program = analyse(image, UnwindTables(image))
        self.reach = find_reach(self.program, Assumptions())
        self.bounds = find_bounds(self.program, Assumptions(), self.reach, ())

    def escapes(self, name):
        return self.at[name] in self.program.escaping

    def covers(self, depth, name="f"):
        bound = self.bounds[self.at[name]]
        return isinstance(bound, Bounded) and bound.size >= depth

    def lost(self, name="f"):
        return str(self.reach[self.at[name]].lost)


@pytest.fixture
def analysed(tmp_path, monkeypatch):
    """Without angr, whose second opinion would hide a fault of the walk."""
    monkeypatch.setattr("zeroize_analysis.program.discovery.jump_targets", lambda image, regions: {})

    def analysed(*parts):
        return Analysed(assemble(tmp_path / "f.so", *parts, flags=["-nostdlib"]))

    return analysed


@pytest.mark.parametrize("count", [2, 17, 65, 200])
def test_any_number_of_functions_that_meet_in_a_register_escape(analysed, count):
    choices = "".join(f"lea rax, [rip+g{n}]; cmp edi, {n}; je 1f;" for n in range(count))
    found = analysed(export("f", f"{choices} 1: ret"), *(function(f"g{n}", "ret") for n in range(count)))
    assert all(found.escapes(f"g{n}") for n in range(count))


def test_a_function_that_is_only_called_does_not_escape(analysed):
    found = analysed(export("f", "lea r8, [rip+deep]; mov [rip+way], r8; xor r8d, r8d; jmp [rip+way]"), DEEP, WAY)
    assert not found.escapes("deep")
    assert found.covers(DEPTH)


WAY = ".data; way: .quad deep"


@pytest.mark.parametrize(
    "body",
    [
        pytest.param("lea r10, [rip+deep]; ret", id="returned in an odd register"),
        pytest.param("lea r11, [rip+deep]; jmp outside@PLT", id="passed in an odd register"),
        pytest.param(f"{PUSH}; lea rbx, [rip+deep]; call rbx; call keeps_rbx; {POP}; ret", id="called and passed"),
        pytest.param(f"{PUSH}; mov rbx, [rip+way]; call rbx; call keeps_rbx; {POP}; ret", id="loaded and passed"),
    ],
)
def test_a_function_escapes_by_any_register(analysed, body):
    calls_it = export("g", "jmp [rip+way]")
    assert analysed(export("f", body), calls_it, function("keeps_rbx", "mov [rdi], rbx; ret"), DEEP, WAY).escapes(
        "deep"
    )


def test_a_table_inside_an_object_that_gets_out_is_exposed(analysed):
    data = ".data; current: .quad inner; outer: .quad 0; inner: .quad deep"
    found = analysed(
        export("f", "mov rax, [rip+current]; jmp [rax]"), export("g", "lea rax, [rip+outer]; ret"), DEEP, data
    )
    assert found.escapes("deep")


def test_a_table_that_is_read_from_its_end_is_exposed(analysed):
    backwards = export("g", "lea rax, [rip+way+16]; sub rax, rdi; mov rax, [rax]; ret")
    assert analysed(export("f", "jmp [rip+way]"), backwards, DEEP, WAY, ".quad 0, 0").escapes("deep")


def test_exported_data_without_a_type_is_exposed(analysed):
    assert analysed(export("f", "jmp [rip+way]"), DEEP, ".data; .globl open; open:", WAY).escapes("deep")


def test_a_pointer_that_is_popped_into_memory_opens_its_calls(analysed):
    found = analysed(export("f", "jmp [rip+way]"), export("g", "push rdi; pop [rip+way]; ret"), DEEP, WAY)
    assert found.program.functions[found.at["f"]].calls[0].is_open


@pytest.mark.parametrize(
    ("body", "table"),
    [
        ("lea rdx, [rip+table]; movsxd rax, dword ptr [rdx+rdi*4]; add rax, rdx; ret", "f2 - table, deep - table"),
        ("lea rax, [rip+table]; ret", "f2 - table; .long deep - ."),
        ("lea rax, [rip+table]; ret", "0, 0, f2 - table - 8, deep - table - 8"),
    ],
)
def test_a_function_in_a_table_of_offsets_that_gets_out_is_a_named_gap(analysed, body, table):
    found = analysed(export("f", body), function("f2", "jmp deep"), DEEP, f".section .rodata; table: .long {table}")
    assert found.escapes("deep")
    assert "offset" in found.program.pinned[found.at["deep"]].reason


def test_a_function_that_is_computed_from_another_is_a_named_gap(analysed):
    found = analysed(export("f", "lea rax, [rip+f2]; add rax, 16; ret"), function("f2", "ret"), DEEP)
    assert found.escapes("deep")
    assert "computed" in found.program.pinned[found.at["deep"]].reason


def test_a_second_entry_in_one_frame_description_is_a_named_gap(analysed):
    found = analysed(export("f", "lea rax, [rip+second]; ret"), export("g", f"inc edi; second: {FRAME}; ret"))
    assert found.escapes("second")
    assert found.at["second"] in found.program.pinned


@pytest.mark.parametrize(("length", "is_pinned"), [(4, True), (40, False)])
def test_a_long_function_needs_no_symbol_to_be_believed(analysed, length, is_pinned):
    found = analysed(export("f", "lea rax, [rip+bare]; ret"), f"bare: .rept {length}; inc edi; .endr; ret")
    assert found.escapes("bare")
    assert (found.at["bare"] in found.program.pinned) == is_pinned


def test_all_code_is_accounted_for(analysed):
    found = analysed(
        export("f", "lea rax, [rip+text]; ret; orphan: inc eax; ret"),
        function("unused", "jmp helper"),
        function("helper", "jmp unused"),
        ".p2align 4; text: .byte 6, 7",
    )
    expected = {"orphan": UNREACHED, "unused": UNUSED, "helper": UNUSED, "text": NOT_FUNCTIONS}
    assert found.program.unexplained == {found.at[name]: reason for name, reason in expected.items()}
    assert all(f"{found.at[name]:#x}" in " ".join(found.program.notes) for name in expected)


@pytest.mark.parametrize("instruction", [APX_ADD, APX_PUSH2, f"call leaf; {APX_ADD}"])
def test_an_apx_instruction_is_named(analysed, instruction):
    assert "APX" in analysed(export("f", f"{instruction}; ret"), function("leaf", "ret")).lost()


def test_what_cannot_be_decoded_after_a_call_is_not_taken_for_the_end(analysed):
    assert "decoded" in analysed(export("f", "call outside@PLT; .byte 6; ret")).lost()


def test_a_call_through_a_pointer_to_what_is_no_function_is_lost(analysed):
    assert "does not behave" in analysed(export("f", "call [rip+way]; ret"), "deep: .byte 6", WAY).lost()


def test_a_callee_that_changes_its_return_address_is_lost(analysed):
    found = analysed(export("f", f"{PUSH}; call turn; {POP}; ret"), function("turn", "mov [rsp], rdi; ret"))
    assert "another place" in found.lost()


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param([export("f", "int3; jmp deep")], id="after a breakpoint"),
        pytest.param([".globl f, g; .type f, @function; f: call leaf; g: jmp deep; leaf: ret"], id="the next symbol"),
        pytest.param([export("f", f"lea rax, [rsp-{DEPTH}]; mov [rax+rdi], rsi; ret")], id="a buffer below rsp"),
        pytest.param(
            [
                export("f", f"{PUSH}; lea rax, [rip+cases]; mov [rsi], rax; jmp rdi; back: {POP}; ret"),
                function("cold", ".cfi_def_cfa_offset 16; call deep; jmp back"),
                ".section .rodata; cases: .long back - cases, cold - cases",
            ],
            id="a cold case of a table that was lost",
        ),
    ],
)
def test_no_path_is_dropped(analysed, parts):
    assert analysed(*parts, DEEP).covers(DEPTH)


def test_a_computed_jump_in_assembly_without_unwind_rules_is_followed(analysed):
    body = f"lea rax, [rip+1f]; add rax, rdi; jmp rax; 1: ret; sub rsp, {DEPTH}; add rsp, {DEPTH}; ret"
    assert analysed(f".globl f; .type f, @function; f: {body}").covers(DEPTH)


@pytest.mark.parametrize("name", ["longjmp", "_longjmp", "siglongjmp", "__longjmp_chk", "setcontext"])
def test_a_path_that_jumps_back_is_no_dying_path(analysed, name):
    found = analysed(export("f", f"call {name}@PLT"))
    assert found.reach[found.at["f"]].throws


@pytest.mark.parametrize(("other", "throws"), [("_setjmp", True), ("strlen", False)])
def test_a_callback_may_jump_back_to_the_librarys_setjmp(analysed, other, throws):
    found = analysed(export("f", "call rdi; ud2"), export("g", f"call {other}@PLT; ret"))
    assert found.reach[found.at["f"]].throws == throws


def test_a_call_to_an_own_ifunc_reaches_its_choices_and_the_lazy_resolver(analysed):
    chooser = f".globl g; .type g, @gnu_indirect_function; {function('g', 'lea rax, [rip+deep]; ret')}"
    found = analysed(export("f", "jmp g@PLT"), chooser, DEEP)
    calls = [call for each in found.program.functions.values() for call in each.calls if call.route == "pointer"]
    assert {(call.functions, call.is_lazy, call.is_open) for call in calls} == {((found.at["deep"],), True, False)}


def test_an_import_without_a_type_may_be_reached_through_a_pointer(analysed):
    found = analysed(export("f", "mov rax, [rip+outside@GOTPCREL]; ret"))
    assert found.program.escaping_imports == {"outside"}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("nops", ["7,2", "5"])
def test_a_list_of_patchable_entries_is_no_table_of_functions(tmp_path, compiler, nops):
    source = (
        "__attribute__((noinline)) static long inner(long n) { return 3 * n; } long op(long n) { return inner(n) + 1; }"
    )
    flags = "-O2", "-shared", "-fPIC", f"-fpatchable-function-entry={nops}"
    tool(compiler, *flags, "-xc", "-", "-o", tmp_path / "f.so", input=source)
    assert [(e.name, e.grade) for e in rewrite(tmp_path / "f.so", dry_run=True).entries] == [("op", "bounded")]


def test_a_pointer_that_is_shifted_for_a_tag_can_be_redirected(analysed):
    found = analysed(export("f", "lea rax, [rip+deep]; lea rax, [rax+rax+1]; ret"), DEEP)
    assert found.escapes("deep")
    assert found.at["deep"] not in found.program.pinned


def test_a_blind_jump_with_a_frame_and_nowhere_to_go_is_lost(analysed):
    assert "not known" in analysed(export("f", f"{PUSH}; test edi, edi; jz 1f; jmp rsi; 1: {POP}; ret")).lost()


def test_a_pointer_behind_many_loads_gets_out(analysed):
    chain = ".data; a: .quad b; b: .quad c; c: .quad way"
    far = export("g", "mov rax, [rip+a]; mov rax, [rax]; mov rax, [rax]; jmp [rax]")
    found = analysed(export("f", "jmp [rip+way]"), far, DEEP, WAY, chain)
    assert found.escapes("deep")
    assert found.program.functions[found.at["g"]].calls[0].is_open


def test_a_walk_that_takes_too_long_is_lost(analysed, monkeypatch):
    monkeypatch.setattr("zeroize_analysis.x86_64.walk._MAX_STEPS", 10)
    assert "too many paths" in analysed(export("f", ".rept 20; inc eax; .endr; ret")).lost()


def test_a_jump_to_an_ifunc_reaches_no_other_part_of_the_plt(analysed):
    chooser = f".globl g; .type g, @gnu_indirect_function; {function('g', 'lea rax, [rip+deep]; ret')}"
    found = analysed(export("f", "jmp g@PLT"), export("h", "jmp __cxa_throw@PLT"), chooser, DEEP)
    assert not found.reach[found.at["f"]].throws


@pytest.mark.parametrize(("around", "grade"), [('.ascii "name=%s"; .byte 0', "bounded"), (".quad 0", "uncovered")])
def test_a_short_string_is_no_table_of_offsets(tmp_path, around, grade):
    """The word reads as "oct", and as the distance to `second`."""
    source = f""".intel_syntax noprefix; .text; .globl first, second; .type first, @function; .type second, @function
        first: .cfi_startproc; lea rax, [rip + text]; mov edx, edi; ret; .cfi_endproc
        .section .strings, "a"; {around}; text: .asciz "oct"; {around}
        .section .distant, "ax"; second: .cfi_startproc; mov eax, edi; ret; .cfi_endproc
    """
    places = f"-Wl,--section-start=.strings=0x10000,--section-start=.distant={0x10008 + 0x74636F:#x},-z,noexecstack"
    tool("gcc", "-shared", "-nostdlib", places, "-xassembler", "-", "-o", tmp_path / "a.so", input=source)
    assert rewrite(tmp_path / "a.so", dry_run=True).entry("second").grade == grade


def thunk(middle):
    return f"call 2f; 1: pause; lfence; jmp 1b; 2: {middle}; ret"


RETURN_THUNK, RETPOLINE = thunk("lea rsp, [rsp+8]"), thunk("mov [rsp], rax")
LABELS = ".section .data.rel.ro; table: .quad hot, cold"
GOTO = "lea rax, [rip+table]; mov rax, [rax+rdi*8]"
IN_FRAME = ".cfi_def_cfa_offset 16"


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param([export("f", f"{PUSH}; call deep; {POP}; jmp back"), function("back", RETURN_THUNK)], id="thunk"),
        pytest.param([export("f", f"{PUSH}; call deep; {POP}; {RETURN_THUNK}")], id="inline thunk"),
        pytest.param([export("f", f"{PUSH}; call err@PLT; call deep; {POP}; ret")], id="another err"),
        pytest.param(
            [
                export("f", f"{PUSH}; call leaf; .cfi_def_cfa_offset 80; call deep; pop rbx; ret"),
                function("leaf", "ret"),
            ],
            id="wrong unwind rules",
        ),
    ],
)
def test_a_function_that_returns_is_seen_to(analysed, parts):
    found = analysed(*parts, DEEP)
    assert found.program.functions[found.at["f"]].returns and found.covers(DEPTH)


def test_what_cannot_be_followed_is_not_taken_never_to_return(tmp_path):
    library = assemble(tmp_path / "f.so", export("f", thunk("pop rcx")))
    assert rewrite(library, dry_run=True).entry("f").grade == "uncovered"


@pytest.mark.parametrize("jump", ["jmp rax", "jmp by_rax", RETPOLINE])
@pytest.mark.parametrize("label", ["cold: ", "call abort@PLT; cold: "], ids=["first", "later"])
def test_a_computed_goto_reaches_a_cold_part(analysed, jump, label):
    found = analysed(
        function("part", f"{IN_FRAME}; {label} mov rdx, [rsp+24]; call deep; {POP}; ret"),
        export("f", f"{PUSH}; {GOTO}; {jump}; hot: {POP}; ret"),
        function("by_rax", RETPOLINE),
        DEEP,
        LABELS,
    )
    assert found.covers(DEPTH) and found.reach[found.at["f"]].stack_arguments == 16


@pytest.mark.parametrize("cold", ["cold: jmp hot", "cold: ret; other: ret", "other: ret; cold: ret"])
def test_the_cold_part_of_a_leaf_is_no_function(analysed, cold):
    labels = f"{LABELS}, {'other' if 'other' in cold else 'hot'}"
    found = analysed(function("part", cold), export("f", f"{GOTO}; jmp rax; hot: ret"), labels)
    (jump,) = found.program.functions[found.at["f"]].calls
    assert not found.escapes("part") and [start for start, _ in jump.cold_parts] == [found.at["part"]]


def test_a_function_pointer_behind_a_table_of_labels_is_no_label(analysed):
    found = analysed(export("f", f"{GOTO}; jmp rax; hot: cold: ret"), DEEP, f"{LABELS}, deep")
    assert found.escapes("deep")


def test_a_label_whose_function_is_not_known_is_a_gap(analysed):
    elsewhere = export("g", "lea rax, [rip+table]; ret")
    jumps = export("f", f"{PUSH}; jmp [rdi]; hot: {POP}; ret")
    assert "label" in analysed(function("part", f"{IN_FRAME}; cold: {POP}; ret"), jumps, elsewhere, LABELS).lost()


def test_a_switch_in_a_cold_part_leads_back_into_its_function(analysed):
    switch = "lea rdx, [rip+cases]; movsxd rax, dword ptr [rdx+rdi*4]; add rax, rdx; jmp rax"
    found = analysed(
        function("part", f"{IN_FRAME}; test esi, esi; jz out; {switch}"),
        export("f", f"{PUSH}; test edi, edi; jnz part; inc eax; case: inc eax; out: {POP}; ret"),
        ".section .rodata; cases: .long out - cases, case - cases",
    )
    assert found.at["case"] in found.program.joins


@pytest.mark.parametrize(
    ("hot", "cold"),
    [
        ("mov [rsp-8], rdi; test edi, edi", "mov rax, [rsp-8]; ret"),
        ("cmp edi, 5", "setg al; ret"),
        ("dec edi", "jmp 1f"),
    ],
    ids=["red zone", "flags", "jumps back"],
)
def test_a_jump_to_a_cold_part_is_no_tail_call(analysed, hot, cold):
    found = analysed(function("part", cold), ".fill 200, 1, 0xcc", export("f", f"{hot}; jnz part; inc eax; 1: ret"))
    assert found.program.functions[found.at["f"]].calls == ()


@pytest.mark.parametrize("way", ["ja 2f", "jne 2f", "jz 1f; jmp 2f"])
@pytest.mark.parametrize("padding", ["", "nop"])
def test_a_path_that_cannot_happen_does_not_lead_into_the_next_function(tmp_path, way, padding):
    first = (
        f".text; .globl f; f: .cfi_startproc; {PUSH}; cmp edi, 1; {way}; 1: pop rbx; ret; 2: .cfi_endproc; {padding}"
    )
    library = assemble(tmp_path / "f.so", first, f".globl g; g: .cfi_startproc; {PUSH}; {POP}; ret; .cfi_endproc")
    report = rewrite(library, dry_run=True)
    assert (report.entry("f").grade, report.cross_check.adopted) == ("bounded", [])


def test_such_a_path_is_a_gap_if_the_other_code_needs_the_frame(analysed):
    found = analysed(export("f", f"{PUSH}; test edi, edi; jz rest; pop rbx; ret"), function("rest", "pop rbx; ret"))
    assert "middle of another function" in found.lost()


def test_two_arrays_may_save_rsp_in_one_slot(analysed):
    array = "mov [rbp-8], rsp; sub rsp, rdi"
    body = f"push rbp; mov rbp, rsp; sub rsp, 16; {array}; test esi, esi; jz 1f; {array}; 1: call deep"
    assert analysed(export("f", f"{body}; mov rsp, [rbp-8]; call deep; leave; ret"), DEEP).lost() == "None"


@pytest.mark.parametrize(
    "use", ["xor edx, edx; div rsi", "test eax, 0xfff", "and rax, -4096", "1: lea rdx, [rip+1b]; sub rdx, rax"]
)
def test_a_function_whose_address_stands_for_its_page_or_its_bytes_keeps_it(analysed, use):
    found = analysed(DEEP, export("f", f"lea rax, [rip+deep]; {use}; ret"))
    assert "used as data" in found.program.pinned[found.at["deep"]].reason
