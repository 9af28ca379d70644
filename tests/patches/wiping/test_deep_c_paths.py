"""The C library's deep paths are wiped, and a call that does not take one still fits a small stack."""

import pytest
from support.building import tool
from support.key_on_stack import assert_wiped, counter, library, outcome
from zeroize_rewrite import rewrite, verify
from zeroize_rewrite._reports.limits import limits_of

_HEADERS = "".join(f"#include <{name}.h>\n" for name in ("dlfcn", "netdb", "stdarg", "stdio", "string"))
_OPENED = 'FILE *file = fopen("/dev/null", "w"); setvbuf(file, 0, _IONBF, 0);'
_APART = "static __attribute__((noipa))"
PRINTING = {
    "fprintf": f'long op(char *key) {{ {_OPENED} return fprintf(file, "key=%s %f", key, 1e30) + 1; }}',
    "a tail jump": f'long op(char *key) {{ {_OPENED} return ((long (*)())fprintf)(file, "<%s>", key); }}',
    "vfprintf": f"""{_APART} int say(FILE *file, char *format, ...) {{
            va_list list; va_start(list, format); return vfprintf(file, format, list) + 1; }}
        long op(char *key) {{ {_OPENED} return say(file, "<%s>", key) + 1; }}""",
    "printf": 'long op(char *key) { setvbuf(stdout, 0, _IONBF, 0); return printf("<%s>\\n", key) + 1; }',
    "a pointer": f"""static int (*volatile print)(FILE *, const char *, ...) = fprintf;
        long op(char *key) {{ {_OPENED} return print(file, "<%s>", key) + 1; }}""",
}


def both(workshop, folder, source, *flags):
    stock = library(folder, "deep", _HEADERS + source, *flags)
    rewrite(stock, folder / "copy.so")
    return outcome(counter(workshop), stock), outcome(counter(workshop), folder / "copy.so")


@pytest.mark.parametrize("case", PRINTING)
def test_a_key_that_is_printed_to_an_unbuffered_stream(case, workshop, tmp_path):
    assert_wiped(*both(workshop, tmp_path, PRINTING[case], *(["-D_FORTIFY_SOURCE=2"] if case == "vfprintf" else [])))


def test_a_stream_with_a_buffer_does_not_pay_for_one_without(workshop, tmp_path):
    source = 'long op(char *key) { return fprintf(fopen("/dev/null", "w"), "<%s>", key) + 1; }'
    before, after = both(workshop, tmp_path, source)
    assert after[0] == before[0] and after[2] < 10000
    proof = verify(tmp_path / "libdeep.so", tmp_path / "copy.so").proof
    assert proof.not_proved["stubs that look at a stream"] == 1


@pytest.mark.parametrize(
    ("arguments", "is_counted"),
    [
        ('"%s %d%% %*f", a, b, c, 1.0', True),
        ('"%d %d %d %d %d", a, b, c, d, e', False),
        ('"%*d %*.*d", a, b, c, d, e', False),
        ('"%5$d", a, b, c, d, e', False),
        ('"%m%d %d %d %d %d", a, b, c, d, e', False),
        ('"%Y", a, b, c, d, e', False),
        ("(char *)a, b, c, d, e, f", False),
    ],
)
def test_a_tail_jump_hands_over_unless_its_format_needs_no_stack_argument(arguments, is_counted, tmp_path):
    """With seven arguments, the last lies where the function's own caller put it."""
    parameters = ", ".join(f"long {name}" for name in "fabcde")
    source = f"int op(FILE *file, {parameters}) {{ return fprintf(file, {arguments}); }}"
    entry = rewrite(library(tmp_path, "deep", _HEADERS + source), dry_run=True).entry("op")
    assert (entry.hands_over is None) == is_counted


def test_a_constructor_that_dlopen_runs(workshop, tmp_path):
    constructor = """static unsigned char key[32]; EXPAND(expand, 9500) __attribute__((constructor)) void start(void) {
        for (int at = 0; at < 32; at++) key[at] = 0x81 + 3 * at;
        key[0] += expand(key) == 0; }"""
    source = f'long op(void) {{ return !dlopen("{library(tmp_path, "module", constructor)}", RTLD_NOW); }}'
    before, after = both(workshop, tmp_path, source)
    assert before[2] > 10500
    assert_wiped(before, after)


def test_a_tls_descriptor_that_saves_the_registers_of_amx(workshop, tmp_path):
    """The test puts a resolver in the descriptor that lays out its frame as glibc 2.39 does on such a processor."""
    resolver = r"""
        .globl resolve_slowly; .hidden resolve_slowly
        resolve_slowly: push %rbx; mov %rsp, %rbx; and $-64, %rsp; sub $11008, %rsp; fxsave (%rsp)
            call *real_resolver(%rip); mov %rbx, %rsp; pop %rbx; ret
        .section .note.GNU-stack"""
    (tmp_path / "resolver.s").write_text(resolver + "\n")
    tool("gcc", "-c", "resolver.s", cwd=tmp_path)
    source = """__thread long calls; __attribute__((visibility("hidden"))) void *real_resolver;
        extern char resolve_slowly[];
        __attribute__((constructor)) static void start(void) {
            void **descriptor;
            __asm__("lea calls@tlsdesc(%%rip), %0" : "=a"(descriptor));
            real_resolver = *descriptor, *descriptor = resolve_slowly;
        }
        long op(char *key) {
            __asm__ volatile("movdqu (%0), %%xmm6; movdqu 16(%0), %%xmm7" : : "r"(key) : "xmm6", "xmm7", "memory");
            return ++calls;
        }"""
    before, after = both(workshop, tmp_path, source, tmp_path / "resolver.o", "-mtls-dialect=gnu2", "-Wl,-z,norelro")
    assert before[2] > 11008
    assert_wiped(before, after)


@pytest.mark.parametrize(
    ("call", "is_named"),
    [('fwprintf(file, L"%ls", key)', True), ('fprintf(file, "%Lf", 1.0L)', True), ('fprintf(file, "%f", 1.0)', False)],
)
def test_the_verdict_names_a_path_that_no_small_stack_has_room_for(call, is_named, tmp_path):
    source = f"#include <wchar.h>\nlong op(FILE *file, wchar_t *key) {{ return {call} + 1; }}"
    report = rewrite(library(tmp_path, "deep", _HEADERS + source), dry_run=True)
    assert ("the C library may go deeper than is wiped" in limits_of([report])) == is_named
