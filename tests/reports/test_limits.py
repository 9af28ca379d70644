"""Each limit is named for a file or a program that can meet it, and not for one that differs only in that."""

import pytest
from support.building import tool
from zeroize_rewrite import Options, rewrite
from zeroize_rewrite._cli import main
from zeroize_rewrite._reports.app import read_record
from zeroize_rewrite._reports.limits import limits_of

PRINTS = "#include <stdio.h>\nint f(char *s, char *format, double x) {{ long double y; return 1 + {}; }}"
OFFSETS = """
    __attribute__((used)) static int hidden(int *p) {{ volatile int a[9]; return a[*p] = 3; }}
    __asm__(".section .rodata; .align 4; table: .long 1, {}; .text");
    void *f(void) {{ void *p; __asm__("lea table(%%rip), %0" : "=r"(p)); return p; }}"""
FREES = "void free(void *); int mprotect(); int f(void *p) {{ {} free(p); return 1; }}"
PLAIN = "int f(int *p) { return *p * 3; }"
STARTS = "int seed; __attribute__((constructor)) static void start(void) { volatile int a[9]; seed = a[seed] = 3; }"
SCALAR, HEAP = {"returns": "scalar"}, {"wipe_heap": True}
# A part of the limit's text; then the source, flags and options with which it applies, and those without.
CASES = {
    "void": (
        "8 bytes in rax",
        ("void f(long *to, long *from) { *to = *from; }", [], SCALAR),
        ("long f(long *from) { return *from; }", [], SCALAR),
    ),
    "void by a callee": (
        "8 bytes in rax",
        ("__attribute__((noipa)) static long g(long *p) { return *p; } void f(long *p) { g(p); }", [], SCALAR),
        ("void f(long *p) { *p = 0; }", [], SCALAR),
    ),
    "filter": ("filter's exports", (PLAIN, ["-Wl,-f,libother.so"], {}), (PLAIN, [], {})),
    "export in data": (
        "not understood",
        (PLAIN + '__asm__(".data; .globl g; .type g, @function; g: ret; .text");', [], {}),
        (PLAIN, [], {}),
    ),
    "offset": ("only an offset", (OFFSETS.format("hidden - table"), [], {}), (OFFSETS.format("2"), [], {})),
    "unlinked": (
        "not linked",
        ("int elsewhere(void); int f(void) { return elsewhere() + 1; }", [], {}),
        ("int getppid(void); int f(void) { return getppid() + 1; }", [], {}),
    ),
    "scanf": (
        "C library may go deeper",
        (PRINTS.format("sscanf(s, format, &y)"), [], {}),
        (PRINTS.format('sscanf(s, "%*d %d", &y)'), [], {}),
    ),
    "precision": (
        "C library may go deeper",
        (PRINTS.format('sprintf(s, "%.9000f", x)'), [], {}),
        (PRINTS.format('sprintf(s, "%.9f 9000", x)'), [], {}),
    ),
    "longjmp": (
        "longjmps leave",
        ("#include <setjmp.h>\nint f(jmp_buf b) { if (!setjmp(b)) longjmp(b, 1); return 1; }", [], {}),
        ("#include <setjmp.h>\nint f(jmp_buf b, int n) { if (n) longjmp(b, 1); return 1; }", [], {}),
    ),
    "rare path": ("C library may go deeper", (FREES.format(""), [], {}), (PLAIN, [], {})),
    "heap": ("freed memory", (FREES.format(""), [], {}), (FREES.format(""), [], HEAP)),
    "no heap": ("freed memory", (FREES.format(""), [], {}), (PLAIN, [], {})),
    "signals": ("signals' frames", (PLAIN, [], {}), ("int f(void) { return 1; }", [], {})),
    "protected page": ("would crash", (FREES.format("mprotect(p, 1, 0);"), [], HEAP), (FREES.format(""), [], HEAP)),
    "no key": (
        "no protection key",
        (PLAIN, [], {"isolate": True}),
        (PLAIN, [], {"isolate": True, "protection_keys": "require"}),
    ),
    "constructor": ("constructors", (PLAIN + STARTS, [], {"isolate_heap": True}), (PLAIN + STARTS, [], {})),
}


@pytest.fixture
def limits(workshop):
    def limits(source, flags, options):
        def make(directory):
            tool("gcc", "-O2", "-w", "-shared", "-fPIC", *flags, "-xc", "-", "-o", directory / "libt.so", input=source)
            return limits_of([rewrite(directory / "libt.so", options=Options(**options), dry_run=True)])

        return " ".join(workshop.once("limits", (source, flags, options), make))

    return limits


@pytest.mark.parametrize("name", CASES)
def test_a_limit_of_a_file_is_named_only_where_it_applies(limits, name):
    text, applying, other = CASES[name]
    assert text in limits(*applying)
    assert text not in limits(*other)


def raw(number):
    return f'__asm__ volatile("syscall" :: "a"({number}) : "rcx", "r11");'


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ("", []),
        ("pthread_exit(0);", ["first thread"]),
        ("__register_frame();", ["no unwind tables"]),
        ('__asm__("mov %rsp, (%rdi); mov (%rsi), %rsp");', ["fibre"]),
        ('__asm__("mov %rsp, %rax; mov %rdi, %rsp");', ["fibre"]),
        (f"dlmopen(); clone(); {raw(13)} {raw(59)}", ["dlmopen", "clone", "handler", "child"]),
    ],
)
def test_the_limits_of_run_follow_from_the_files(tmp_path, body, texts):
    source = f"int main(int count) {{ if (count > 9) {{ {body} }} }}"
    tool("gcc", "-O2", "-w", "-fno-builtin", "-xc", "-", "-o", tmp_path / "program", input=source)
    main(["app", str(tmp_path / "program"), "-o", str(tmp_path / "out")])
    found = read_record(tmp_path / "out").limits
    assert len(found) == len(texts)
    assert all(text in limit and limit.endswith("(program)") for text, limit in zip(texts, found, strict=True))


def test_app_names_an_unlinked_import_unless_its_library_is_hardened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = {
        "libuser.so": "int other(); int f(void) { return other() + 1; }",
        "libother.so": "int other(int *p) { return *p; }",
    }
    for name, source in sources.items():
        tool("gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", name, input=source)
    linking = "-L.", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-luser"
    tool("gcc", "-w", "-xc", "-", *linking, "-lother", "-o", "linked", input="int main() { return f(); }")
    tool("gcc", "-w", "-xc", "-", *linking, "-o", "host", input="int other() { return 1; } int main() { return f(); }")
    for program in ("linked", "host"):
        assert main(["app", f"./{program}", "--add", "libuser.so", "--no-cache", "-o", f"{program}.out"]) == 0
        assert any("not linked" in text for text in read_record(tmp_path / f"{program}.out").limits) == (
            program == "host"
        )


def test_a_package_names_what_stays_stock(tmp_path, capsys):
    (folder := tmp_path / "package").mkdir()
    (folder / "package.json").write_text('{"name": "acme", "version": "1.0.0"}')
    (folder / "binding.gyp").write_text("{}")
    tool("gcc", "-c", "-xc", "-", "-o", tmp_path / "f.o", input=PLAIN)
    tool("ar", "rc", folder / "libf.a", tmp_path / "f.o")
    tool("tar", "-czf", tmp_path / "acme.tgz", "-C", tmp_path, "package")
    assert main([str(tmp_path / "acme.tgz"), "-o", str(tmp_path / "out.tgz")]) == 0
    verdict = capsys.readouterr().out.splitlines()[0]
    assert "static libraries stay stock" in verdict and "as it is installed" in verdict


@pytest.mark.parametrize("command", [["app", "site/program", "site/libt.so"], ["site"]], ids=["app", "package"])
def test_a_private_unwinder_in_another_file_is_named(tmp_path, monkeypatch, capsys, command):
    """Debian has no static one to link, so the program only has one of its messages."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site").mkdir()
    tool("gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", "site/libt.so", input=PLAIN)
    for number, message in enumerate(("hello", "libunwind: %s - %s")):
        tool("gcc", "-w", "-xc", "-", "-o", "site/program", input=f'int main() {{ puts("{message}"); }}')
        assert main([*command, "--add", "libt.so", "--no-cache", "-o", f"out{number}"]) == 0
        assert ("private unwinder leaves frames unwiped (program)" in capsys.readouterr().out) == bool(number)
