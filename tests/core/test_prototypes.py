"""Prototypes from headers and DWARF, checked against the code that gcc and clang make."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest
from elftools.elf.elffile import ELFFile
from support.abi_oracle import Program
from zeroize_patches.x86_64.abi import SCALAR, VOID, Results
from zeroize_rewrite._core.knowledge import debug_files
from zeroize_rewrite._core.knowledge.dwarf import read_dwarf
from zeroize_rewrite._core.knowledge.headers import read_headers
from zeroize_rewrite._core.knowledge.prototype import Parameter
from zeroize_rewrite._errors import InputError

INT = Results(rax=4)
COMPILERS = ["gcc", "clang"]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options).stdout


def build(folder, source, *flags, compiler="gcc", suffix=".c"):
    (folder / f"lib{suffix}").write_text(source)
    run(compiler, "-w", "-shared", "-fPIC", "-O2", "-g", *flags, folder / f"lib{suffix}", "-o", folder / "lib.so")
    return folder / "lib.so"


def from_header(folder, text, name="api.h", defines=()):
    (folder / name).write_text(text)
    return read_headers([folder / name], [], defines)


def from_dwarf(library):
    by_address = read_dwarf(library)
    symbols = (line.split() for line in run("nm", "--defined-only", library).splitlines())
    return {name: by_address[int(at, 16)] for at, _, name in symbols if int(at, 16) in by_address}


def facts(prototypes):
    return {name: (prototype.results, prototype.stack_bytes) for name, prototype in prototypes.items()}


def compile_program(folder, program, compiler, *flags):
    (folder / "program.c").write_text(program.source)
    run(compiler, "-w", "-g", *flags, folder / "program.c", "-o", folder / "program")
    return folder / "program"


def verdicts(executable, program, prototypes):
    claims = {name: prototypes[name] for name in program.names if name in prototypes}
    claims = {name: claim for name, claim in claims.items() if claim.stack_bytes is not None}
    lines = [
        f"{program.names.index(name)} {claim.stack_bytes} {r.rax} {r.rdx} {r.xmm0} {r.xmm1} {r.x87}"
        for name, claim in claims.items()
        for r in [claim.results]
    ]
    return dict(zip(claims, run(executable, input="\n".join(lines)).split(), strict=True))


def check_random_signatures(folder, seed, compiler, *flags):
    """Gives how many of 120 prototypes were shown to hold, from the header and from DWARF, which lacks some."""
    held = []
    program = Program(seed, 120)
    executable = compile_program(folder, program, compiler, *flags)
    for prototypes in from_header(folder, program.header), from_dwarf(executable):
        found = verdicts(executable, program, prototypes)
        assert {name: prototypes[name] for name, verdict in found.items() if verdict == "broken"} == {}
        held.append(list(found.values()).count("holds"))
    return held


@pytest.mark.parametrize(
    ("seed", "compiler", "version", "by_dwarf"),
    [(1, "gcc", 5, 111), (2, "clang", 5, 115), (3, "gcc", 4, 116), (4, "clang", 4, 111)],
)
def test_no_argument_or_result_is_lost(tmp_path, seed, compiler, version, by_dwarf):
    assert check_random_signatures(tmp_path, seed, compiler, f"-gdwarf-{version}") == [120, by_dwarf]


@pytest.mark.slow
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("seed", range(100, 120))
def test_no_argument_or_result_is_lost_in_many_more(tmp_path, seed, compiler):
    flags = f"-O{seed % 2}", f"-gdwarf-{4 + seed // 2 % 2}"
    by_header, by_dwarf = check_random_signatures(tmp_path, seed, compiler, *flags)
    assert by_header >= 119 and by_dwarf >= 101  # the lowest over these seeds; some of clang's calls fail unwrapped


def test_the_oracle_notices_a_claim_that_is_too_small(tmp_path):
    program = Program(5, 100)
    executable = compile_program(tmp_path, program, "gcc")
    truth = from_header(tmp_path, program.header)
    for register in ("rax", "rdx", "xmm0", "xmm1", "x87"):
        short = {name: replace(p, results=replace(p.results, **{register: 0})) for name, p in truth.items()}
        assert "broken" in verdicts(executable, program, short).values(), register
    short = {name: replace(p, stack_bytes=p.stack_bytes - 8) for name, p in truth.items() if p.stack_bytes}
    assert "broken" in verdicts(executable, program, short).values()


TYPES = """
#include <emmintrin.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
typedef struct { long a, b; } longs;
typedef struct { int a[3]; } ints;
typedef struct { double a, b; } doubles;
typedef struct { double a; long b; } mixed;
typedef struct { char a[33]; } large;
typedef struct { long double a; } wrapped;
typedef struct { unsigned a : 3, b : 29; } bits;
typedef struct { _Alignas(32) char a[32]; } aligned;
typedef struct { _Alignas(128) char a; } too_aligned;
typedef union { int *a; long *b; } __attribute__((transparent_union)) either;
typedef enum { A, B } choice;
#define SIX long a, long b, long c, long d, long e, long f
"""
EXPECTED = {
    "void nothing(void)": (VOID, 0),
    "bool truth(void)": (Results(rax=1), 0),
    "int8_t narrow(void)": (Results(rax=1, signed=True), 0),
    "uint16_t word(void)": (Results(rax=2), 0),
    "choice chosen(SIX, char g)": (INT, 8),
    "char *pointer(SIX, int g[9], int h(void), va_list i, either j)": (SCALAR, 32),
    "float single(SIX, double g)": (Results(xmm0=4), 0),
    "long double extended(long double a)": (Results(x87=1), 16),
    "wrapped in_struct(SIX, int g, wrapped h)": (Results(x87=1), 32),
    "__int128 wide(__int128 a)": (Results(rax=8, rdx=8), 0),
    "__float128 quad(__float128 a)": (Results(xmm0=16), 0),
    "_Complex double complex_pair(_Complex float a)": (Results(xmm0=8, xmm1=8), 0),
    "__m64 mmx(__m64 a)": (Results(xmm0=8), 0),
    "__m128i sse(__m128 a)": (Results(xmm0=16), 0),
    "longs pair(long a, long b, long c, long d, long e, longs spilled, long f)": (Results(rax=8, rdx=8), 16),
    "ints triple(bits a)": (Results(rax=8, rdx=4), 0),
    "doubles reals(doubles a, doubles b, doubles c, doubles d, float e)": (Results(xmm0=8, xmm1=8), 8),
    "mixed both(large a)": (Results(rax=8, xmm0=8), 40),
    "large in_memory(SIX)": (SCALAR, 8),
    "bits over_aligned(SIX, int g, aligned h)": (INT, 64),
    "void past_the_limit(too_aligned a)": (VOID, None),
    "int variadic(SIX, int g, ...)": (INT, 8),
}
EXPECTED_BY_NAME = {text.partition("(")[0].split()[-1].lstrip("*"): fact for text, fact in EXPECTED.items()}
DEFINITIONS = TYPES + "".join(f'{text} {{ __asm__ volatile("ud2 # {n}"); }}\n' for n, text in enumerate(EXPECTED))


def test_headers_give_exact_prototypes(tmp_path):
    prototypes = from_header(tmp_path, TYPES + "".join(f"{text};" for text in EXPECTED))
    assert facts(prototypes) == EXPECTED_BY_NAME
    assert all(prototype.exact for prototype in prototypes.values())
    assert [name for name, prototype in prototypes.items() if prototype.variadic] == ["variadic"]


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", ""),
        ("gcc", "-O0"),
        ("gcc", "-gdwarf-4"),
        ("gcc", "-flto"),
        ("gcc", "-gz"),
        ("clang", ""),
        ("clang", "-O0 -gdwarf-4"),
        ("clang", "-flto -fuse-ld=lld"),
    ],
)
def test_dwarf_agrees_with_headers(tmp_path, compiler, flags):
    prototypes = from_dwarf(build(tmp_path, DEFINITIONS, *flags.split(), compiler=compiler))
    assert facts(prototypes) == EXPECTED_BY_NAME
    assert [name for name, prototype in prototypes.items() if prototype.variadic] == ["variadic"]


def test_parameters_describe_a_call(tmp_path):
    declared = (
        "struct big { long a[3]; } f(const char *in, char *out, short n, float x, void (*done)(void), long double y)"
    )
    expected = (
        Parameter("result", "pointer", 8, False),
        Parameter("in", "pointer", 8, True),
        Parameter("out", "pointer", 8, False),
        Parameter("n", "integer", 2, False),
        Parameter("x", "float", 4, False),
        Parameter("done", "callback", 8, False),
        Parameter("y", "other", 16, False),
    )
    assert from_header(tmp_path, declared + ";")["f"].parameters == expected
    assert from_dwarf(build(tmp_path, declared + "{}"))["f"].parameters == expected


def test_rare_declarations(tmp_path):
    text = """
        struct hidden;
        struct __attribute__((packed)) unaligned { char a; long b; } packed(struct unaligned a);
        union zero_width { double a; int : 0; } either_register(void);
        struct empty {} empty(struct empty a);
        _Complex long double two_x87(void);
        _Float16 half(void);
        int old_style();
        int completed(); int completed(long double);
        void takes_incomplete(struct hidden a);
        int relabelled(void); int relabelled(void) __asm__("label");
        void one(void) __asm__("shared"); double other(void) __asm__("shared");
        struct hidden gives_incomplete(void);
        static inline int local(void) { return _mm_no_such_intrinsic(); }
        __attribute__((ms_abi)) void microsoft(void);
        __attribute__((vectorcall)) void vector_call(void);
        __attribute__((preserve_most)) void preserving(void);
        __attribute__((no_caller_saved_registers)) void saving(void);
    """
    assert facts(from_header(tmp_path, text)) == {
        "packed": (SCALAR, 16),
        "either_register": (Results(rax=8, xmm0=8), 0),
        "empty": (VOID, 0),
        "two_x87": (Results(x87=2), 0),
        "half": (Results(xmm0=4), 0),
        "old_style": (INT, None),
        "microsoft": (VOID, None),
        "completed": (INT, 16),
        "takes_incomplete": (VOID, None),
        "label": (INT, 0),
        "shared": (Results(xmm0=8), 0),
    }


def test_a_wide_vector_is_exact_only_when_avx_is_promised(tmp_path):
    text = "#include <immintrin.h>\n__m256i f(__m256i a);"
    unsure, sure = from_header(tmp_path, text)["f"], from_header(tmp_path, text, defines=["__AVX__"])["f"]
    assert (unsure.results, unsure.stack_bytes, unsure.exact) == (Results(rax=8, xmm0=32, xmm1=16), 32, False)
    assert (sure.results, sure.stack_bytes, sure.exact) == (Results(xmm0=32), 0, True)


CLASSES = """
#include <memory>
#include <string>
#include <utility>
#define FIVE long, long, long, long, long
namespace n {
struct Plain { double a; };
struct Owner { double a; ~Owner(); };
struct Pinned { double a; Pinned() = default; Pinned(const Pinned &) = delete; };
struct Derived : Plain { long b; };
template <class T> struct Box { T a; T get(); };
template <class T> T Box<T>::get() { return a; }
struct Root { virtual long first(); long a; };
struct Side { virtual double second(); };
struct Key : Root, Side { Key(FIVE); double second() override;
    int method(FIVE, long) const; static void alone(FIVE, long); };
struct Shared : virtual Root { Shared(FIVE); };
Plain plain(Plain); Owner owner(FIVE, Owner); Pinned pinned(); Derived derived(); Box<double> box();
std::string name(); std::pair<long, long> pair(); std::unique_ptr<int> unique();
}
"""
CLASS_BODIES = """
namespace n {
volatile int sink;
Owner::~Owner() { sink = 1; } long Root::first() { return 2; } double Side::second() { return 3; }
Key::Key(FIVE) {} double Key::second() { return a; } int Key::method(FIVE, long) const { return 5; }
void Key::alone(FIVE, long) { sink = 6; } Shared::Shared(FIVE) {}
Plain plain(Plain a) { return a; } Owner owner(FIVE, Owner) { return {}; } Pinned pinned() { return {}; }
Derived derived() { return {}; } Box<double> box() { return {7}; }
std::string name() { return {}; } std::pair<long, long> pair() { return {}; }
std::unique_ptr<int> unique() { return {}; }
}
"""
# What the Itanium C++ ABI requires; a prototype may keep more only if it says that it is not exact.
CLASS_FACTS = {
    "_ZN1n5plainENS_5PlainE": (Results(xmm0=8), 0),
    "_ZN1n5ownerElllllNS_5OwnerE": (SCALAR, 8),
    "_ZN1n6pinnedEv": (SCALAR, 0),
    "_ZN1n7derivedEv": (Results(rax=8, xmm0=8), 0),
    "_ZN1n3boxEv": (Results(xmm0=8), 0),
    "_ZN1n4nameB5cxx11Ev": (SCALAR, 0),
    "_ZN1n4pairEv": (Results(rax=8, rdx=8), 0),
    "_ZN1n6uniqueEv": (SCALAR, 0),
    "_ZN1n3KeyC1Elllll": (VOID, 0),
    "_ZN1n3KeyC2Elllll": (VOID, 0),
    "_ZN1n6SharedC2Elllll": (VOID, 8),
    "_ZN1n5OwnerD1Ev": (VOID, 0),
    "_ZNK1n3Key6methodEllllll": (INT, 8),
    "_ZN1n3Key5aloneEllllll": (VOID, 0),
}


@pytest.mark.parametrize("origin", ["api.h", "api.hpp", "g++", "clang++"])
def test_classes(tmp_path, origin):
    if origin.startswith("api"):
        prototypes = from_header(tmp_path, CLASSES, origin)
    else:
        flags = ["-std=c++17", *(["-fstandalone-debug"] if origin == "clang++" else [])]
        prototypes = from_dwarf(build(tmp_path, CLASSES + CLASS_BODIES, *flags, compiler=origin, suffix=".cc"))
    for name, (results, stack_bytes) in CLASS_FACTS.items():
        found = prototypes[name]
        assert found.stack_bytes >= stack_bytes, name
        assert all(getattr(found.results, part) >= getattr(results, part) for part in ("rax", "rdx", "xmm0")), name
        assert found.results == results or not found.exact, name
    assert all(prototypes[name].exact for name in ("_ZN1n5plainENS_5PlainE", "_ZN1n3boxEv", "_ZN1n4nameB5cxx11Ev"))
    assert all(prototypes[name].results.xmm0 == 8 for name in prototypes if name.endswith("Key6secondEv"))


def test_a_parameter_that_clang_leaves_out_is_not_lost(tmp_path):
    source = 'struct Owner { ~Owner(); }; extern "C" void f(long, long, long, long, long, long, Owner) {}'
    for level, stack_bytes in (("-O0", None), ("-O2", 8)):
        library = build(tmp_path, source, level, compiler="clang++", suffix=".cc")
        assert facts(from_dwarf(library)) == {"f": (VOID, stack_bytes)}


def test_headers_share_one_unit_and_take_options(tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "base.h").write_text("typedef RESULT result;")
    (tmp_path / "a b.h").write_bytes(b"\xef\xbb\xbf#include <base.h>\r\n/* caf\xe9 */\r\n")
    (tmp_path / "second.h").write_text("result f(void);")
    found = read_headers([tmp_path / "a b.h", tmp_path / "second.h"], [tmp_path / "include"], ["RESULT=double"])
    assert (found["f"].results, found["f"].source) == (Results(xmm0=8), "header second.h")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\nmissing_t f(void);", r"api.h', line 2: unknown type name 'missing_t'"),
        (b'#include "gone.h"', "'gone.h' file not found"),
        ("int f(void);".encode("utf-16"), "UTF-16"),
        (b"#error \x1b[2J", "api.h"),
        (None, "is not a file"),
    ],
)
def test_a_bad_header_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "api.h").write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        read_headers([tmp_path / "api.h"], [], [])
    assert str(error.value).isprintable()


def test_libclang_is_loaded_only_for_a_header():
    code = "import sys, zeroize_rewrite._core.knowledge.headers as h; h.read_headers([], [], [])"
    code += "; print('clang' in sys.modules)"
    assert run(sys.executable, "-c", code) == "False\n"


SIMPLE = "static inline double half(double x) { return x / 2; }\ndouble f(double x) { return half(x); }\n"


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", "-g0"),
        ("gcc", "-g1"),
        ("g++", "-g1"),
        ("gcc", "-g1 -flto"),
        ("clang", "-gline-tables-only"),
        ("gcc", "-gsplit-dwarf"),
        ("gcc", "-mabi=ms"),
    ],
)
def test_dwarf_without_usable_types_gives_nothing(tmp_path, compiler, flags):
    assert read_dwarf(build(tmp_path, SIMPLE, *flags.split(), compiler=compiler)) == {}


def test_assembly_is_not_taken_for_void(tmp_path):
    source = ".globl f\n.type f, @function\nf: mov $1, %eax\nret\n.size f, .-f\n"
    library = build(tmp_path, source, "-gdwarf-5", suffix=".s")
    assert "DW_TAG_subprogram" in run("readelf", "--debug-dump=info", library)
    assert read_dwarf(library) == {}


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_the_microsoft_convention_gives_only_the_result(tmp_path, compiler, level):
    source = (
        "__attribute__((ms_abi)) long microsoft(long a, long b) { return a * b; }\nint ordinary(int a) { return a; }"
    )
    prototypes = from_dwarf(build(tmp_path, source, level, compiler=compiler))
    assert facts(prototypes) == {"microsoft": (SCALAR, None), "ordinary": (INT, 0)}
    assert prototypes["microsoft"].parameters == ()


def test_clones_and_cold_parts_give_nothing(tmp_path):
    source = """
        void abort(void);
        __attribute__((noinline)) static void inner(const long *a, long *out) { *out = *a * 3; }
        int outer(long *a) { if (!a) abort(); inner(a, a + 1); return 1; }
    """
    library = build(tmp_path, source)
    assert all(name in run("nm", library) for name in ("inner.isra", "outer.cold"))
    assert facts(from_dwarf(library)) == {"outer": (INT, 0)}


@pytest.mark.parametrize("linker", ["gold", "lld"])
def test_folded_functions_get_the_superset(tmp_path, linker):
    source = "void ignores(void) {}\ndouble returns(double x) { return x; }"
    library = build(tmp_path, source, "-ffunction-sections", f"-fuse-ld={linker}", "-Wl,--icf=all,-Bsymbolic")
    found = from_dwarf(library)
    assert found["ignores"] is found["returns"]
    assert (found["ignores"].results, found["ignores"].exact) == (Results(xmm0=8), False)


def test_an_alias_of_unknown_type_gives_nothing(tmp_path):
    assert read_dwarf(build(tmp_path, 'void f(void) {}\ndouble g(double) __attribute__((alias("f")));')) == {}


def split_off(library, debug):
    debug.parent.mkdir(parents=True, exist_ok=True)
    run("objcopy", "--only-keep-debug", library, debug)
    run("strip", library)


def test_debuglink_is_followed_only_to_the_right_file(tmp_path):
    library, debug = build(tmp_path, SIMPLE), tmp_path / ".debug" / "lib.debug"
    embedded = facts(read_dwarf(library))
    split_off(library, debug)
    run("objcopy", f"--add-gnu-debuglink={debug}", library)
    assert facts(read_dwarf(library)) == embedded != {}
    debug.write_bytes(debug.read_bytes() + b"\0")
    assert read_dwarf(library) == {}


def test_build_id_is_followed_only_to_the_right_file(tmp_path, monkeypatch):
    monkeypatch.setattr(debug_files, "DEBUG_ROOT", tmp_path)
    debug = tmp_path / ".build-id" / "ab" / "cdef01.debug"
    library = build(tmp_path, SIMPLE, "-Wl,--build-id=0xabcdef01")
    split_off(library, debug)
    assert [prototype.results for prototype in read_dwarf(library).values()] == [Results(xmm0=8)]
    debug.write_bytes(debug.read_bytes().replace(bytes.fromhex("abcdef01"), bytes(4)))
    assert read_dwarf(library) == {}


def test_what_dwz_moved_to_another_file_is_found(tmp_path):
    library, twin, shared = build(tmp_path, DEFINITIONS), tmp_path / "twin.so", tmp_path / "shared.debug"
    twin.write_bytes(library.read_bytes())
    run("dwz", "-m", shared, library, twin)
    assert facts(from_dwarf(library)) == EXPECTED_BY_NAME
    shared.unlink()
    with pytest.raises(InputError, match=r"shared\.debug"):
        read_dwarf(library)


def test_damage_ends_in_an_answer_or_a_refusal(tmp_path):
    library = build(tmp_path, DEFINITIONS)
    image = library.read_bytes()
    with library.open("rb") as file:
        elf = ELFFile(file)
        spans = [(s["sh_offset"], s["sh_size"]) for s in map(elf.get_section_by_name, (".debug_info", ".debug_abbrev"))]
        spans += [(0, 64), (elf["e_shoff"], elf["e_shnum"] * 64)]
    generator, refusals = random.Random(1), 0
    for _ in range(100):
        damaged = bytearray(image)
        start, size = generator.choice(spans)
        for _ in range(3):
            damaged[start + generator.randrange(size)] = generator.randrange(256)
        library.write_bytes(damaged)
        try:
            read_dwarf(library)
        except InputError as error:
            assert "lib.so" in str(error) and str(error).isprintable()
            refusals += 1
    assert refusals > 20
