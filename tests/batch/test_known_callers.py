"""`app` and packages clear the result registers that an examined call does not read, and keep them for any other."""

import shutil
import subprocess
from random import Random

import pytest
from support import processor, result_registers
from support.building import tool
from zeroize_rewrite._batch.known_callers import Surroundings
from zeroize_rewrite._cli import main
from zeroize_rewrite._system.linking import read_linking

FLAGS = [
    "gcc -O2",
    "gcc -O0 -no-pie -fno-pic",
    "clang -O2 -fno-omit-frame-pointer",
    "gcc -O2 -mavx -fcf-protection -fstack-protector-all -Wl,--build-id=none",
    "gcc -O3 -fno-plt -fno-asynchronous-unwind-tables",
    "clang -O1 -fuse-ld=lld -Wl,--build-id=none",
    "musl-gcc -O2",
    "clang -O2 -fno-plt",
    "gcc -Os",
]
# One calls through registers that it loaded long before. The other pushes rax or rdx only to align the stack.
MAY_KEEP = FLAGS[-2:]
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 54))]
LIBRARY = """
    #include <string.h>
    void set_key(unsigned long *context, const unsigned long *key) { memcpy(context, key, 32); }
    double half(int n) { return n / 2.0; }"""
KEY = "static unsigned long context[4], key[4] = {[0 ... 3] = 0x5EC2E75EC2E75EC2}; void set_key(void *, void *);"
# Both have the same bytes up to the return site, at the same place.
IGNORES = "double half(int); double use(void) { half(7); return 1; }"
READS = "double half(int); double use(void) { return half(7) + 1; }"


def build(folder, name, source, *link, flags="gcc -O2"):
    folder.mkdir(parents=True, exist_ok=True)
    command = flags.split()
    if name.endswith(".so"):
        command = [each for each in command if each not in ("-no-pie", "-fno-pic")] + ["-shared", "-fPIC"]
    paths = f"-L{folder}", "-Wl,-rpath,$ORIGIN"
    tool(*command, "-w", "-xc", "-", "-o", folder / name, *paths, *link, input=source)
    return folder / name


def run(*command):
    """Gives the output, and the words of the key at each LOOK."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout, [*map(int, done.stderr.split())]


def app(program, *more):
    folder = program.parent.parent / "app"
    assert main(["app", *map(str, (program, *more)), "--add", "libt.so", "--no-cache", "-o", str(folder)]) == 0
    return folder / "run"


@pytest.fixture
def stock(tmp_path):
    build(tmp_path / "stock", "libt.so", LIBRARY)
    return tmp_path / "stock"


@pytest.mark.parametrize("seed", SEEDS)
def test_every_result_arrives_and_no_key_stays(seed, tmp_path):
    flags, folder = FLAGS[seed % len(FLAGS)], tmp_path / "stock"
    if "-mavx" in flags and not processor.HAS_AVX:
        flags = flags.replace("-mavx", "")
    sources = result_registers.generate(seed, "-mavx" in flags)
    compiler = "musl-gcc" if "musl" in flags else "gcc"
    build(folder, "libt.so", sources.library, flags=f"{compiler} -O2 {'-mavx' * ('-mavx' in flags)}")
    build(folder, "libfar.so", sources.far, "-lt", flags=flags)
    build(folder, "libfarther.so", sources.farther, "-lfar", flags=flags)
    program = build(folder, "main", sources.program, "-lfarther", "-lfar", "-lt", flags=flags)

    (before, left_before), (after, left) = run(program), run(app(program), program)
    assert after == before
    assert all(left_before)
    leaking = [call for call, count in zip(sources.calls, left, strict=True) if count]
    assert leaking == [] or flags in MAY_KEEP


def test_the_verdict_still_names_kept_registers(stock, capsys):
    app(build(stock, "main", f"{KEY} int main(void) {{ set_key(context, key); }}", "-lt"))
    verdict, *rest = capsys.readouterr().out.splitlines()
    assert "result registers are not cleared" in verdict
    assert any("except after a call that was seen not to read them" in line for line in rest)


def test_main_returns_only_an_int(stock):
    source = f"{result_registers.WATCH} {KEY} int main(void) {{ set_key(context, key); LOOK(); }}"
    program = build(stock, "main", source, "-lt")
    assert (run(program)[1], run(app(program), program)[1]) == ([4], [0])


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--wipe-heap", "--isolate", "--attacker=speculative"])
def test_the_copy_passes_verify(stock, option):
    source = f"{result_registers.WATCH} {KEY} int main(void) {{ set_key(context, key); LOOK(); }}"
    program = build(stock, "main", source, "-lt")
    launcher = app(program, option)
    assert run(launcher, program)[1] == [0]
    (copy,) = launcher.parent.glob("copies/*/root/**/libt.so")
    assert main(["verify", str(stock / "libt.so"), str(copy)]) == 0


def test_a_function_from_dlsym_is_covered(stock):
    source = f"""{result_registers.WATCH} {KEY}
        #include <dlfcn.h>
        int main(void) {{
            void *library = dlopen("libt.so", RTLD_NOW);
            ((void (*)(void *, void *))dlsym(library, "set_key"))(context, key);
            LOOK();
            printf("%g", ((double (*)(int))dlsym(library, "half"))(7));
        }}"""
    program = build(stock, "main", source)
    assert run(program) == ("3.5", [4])
    assert run(app(program, stock / "libt.so"), program) == ("3.5", [0])


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_an_updated_caller_and_another_program_get_their_results(stock, build_id):
    flags, start = f"gcc -O2 -Wl,--build-id={build_id}", 'int main(void) { printf("%g", use()); }'
    program = build(stock, "main", f"#include <stdio.h>\n__attribute__((noipa)) {IGNORES} {start}", "-lt", flags=flags)
    launcher = app(program)
    for name in ("main", "other"):
        changed = build(stock, name, f"#include <stdio.h>\n{READS} {start}", "-lt", flags=flags)
        assert run(launcher, changed)[0] == "4.5"


def test_a_module_that_takes_the_place_of_an_examined_one_gets_its_results(stock):
    look = f"{result_registers.WATCH} {KEY} void leak(void) {{ set_key(context, key); LOOK(); getpid(); }}"
    modules = [build(stock, name, f"{use} {look}", "-lt") for name, use in (("a.so", IGNORES), ("b.so", READS))]
    source = """
        #include <dlfcn.h>
        #include <stdio.h>
        int main(int count, char **names) {
            for (int n = 1; n < count; n++) {
                void *module = dlopen(names[n], RTLD_NOW);
                dlopen("libt.so", RTLD_NOW);
                double (*use)(void) = dlsym(module, "use");
                printf("%p %g\\n", use, use());
                ((void (*)(void))dlsym(module, "leak"))();
                dlclose(module);
            }
        }"""
    program = build(stock, "main", source)
    output, left = run(app(program, modules[0]), program, *modules, *modules)
    places, values = output.split()[::2], output.split()[1::2]
    assert places[2] == places[3]
    assert values == ["1", "4.5"] * 2
    assert left[0] == 0 < left[1]


def test_a_library_may_be_unloaded_before_a_file_that_does_not_need_it(stock):
    """Its handler for that file's unloading would be gone by then."""
    wrapper = build(stock, "libw.so", IGNORES, "-lt")
    other = shutil.copytree(stock, stock.parent / "other")
    source = """
        #include <dlfcn.h>
        int main(int count, char **names) {
            void *wrapper = dlopen(names[1], RTLD_NOW);
            dlclose(dlopen(names[2], RTLD_NOW));
            return dlclose(wrapper);
        }"""
    program = build(stock, "main", source)
    run(app(program, wrapper), program, other / "libw.so", stock / "libt.so")


def test_an_argument_that_only_an_updated_dependency_reads_arrives(stock):
    build(stock, "libreport.so", "void report(double value) {}")
    source = "double half(int); void report(double); int main(void) { report(half(7)); }"
    program = build(stock, "main", source, "-lreport", "-lt")
    launcher = app(program)
    build(stock, "libreport.so", '#include <stdio.h>\nvoid report(double value) { printf("%g", value); }')
    assert run(launcher, program)[0] == "3.5"


@pytest.mark.parametrize("flags", ["gcc -O2 -mindirect-branch=thunk -mfunction-return=thunk", "gcc -O2 -pg -mfentry"])
def test_a_result_that_is_passed_straight_on_arrives(stock, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for gmon.out
    source = """
        #include <math.h>
        #include <stdio.h>
        double half(int);
        __attribute__((noipa)) void show(double value) { printf("%g ", value); }
        __attribute__((noipa)) double same(double value) { return value; }
        __attribute__((noipa)) double wrapped(int n) { double value = half(n); __asm__ volatile(""); return value; }
        void (*volatile pointer)(double) = show;
        int main(void) {
            char text[32];
            pointer(half(1)), show(half(2)), show(same(half(3))), show(wrapped(4)), show(sin(half(5)));
            show(ldexp(half(6), 2)), printf("%g ", half(7)), strfromd(text, sizeof text, "%g", half(8)), puts(text);
        }"""
    program = build(
        stock, "main", source, "-lt", "-lm", "-fno-builtin", "-D_GNU_SOURCE", "-includestdlib.h", flags=flags
    )
    assert run(app(program), program) == run(program)


@pytest.mark.parametrize("flags", ["-mfunction-return=thunk -DCOUNT=plain++", "-mtls-dialect=gnu2 -DCOUNT=count++"])
def test_an_x87_result_passes_a_call_that_keeps_to_no_convention(stock, flags):
    build(stock, "libt.so", "long double third(int n) { return n / 3.0L; }")
    wrapper = """
        __thread volatile int count;
        volatile int plain;
        long double third(int);
        long double wrapped(int n) { long double value = third(n); COUNT; return value; }"""
    build(stock, "libw.so", wrapper, "-lt", flags=f"gcc -O2 {flags}")
    source = '#include <stdio.h>\nlong double wrapped(int); int main(void) { printf("%Lg", wrapped(6)); }'
    program = build(stock, "main", source, "-lw", "-lt")
    assert run(app(program), program)[0] == "2"


def test_a_damaged_caller_ends_nothing(stock):
    program = build(stock, "main", f"{KEY} int main(void) {{ set_key(context, key); }}", "-lt")
    files, chance, data = [read_linking(each) for each in (program, stock / "libt.so")], Random(0), program.read_bytes()
    found = set()
    for _ in range(200):
        damaged = bytearray(data)
        for place in chance.sample(range(len(data)), 24):
            damaged[place] = chance.choice([0, 0x7F, 0x80, 0xFF, chance.randrange(256)])
        program.write_bytes(damaged)
        found.add(Surroundings(files).callers_of(files[1]) is None)
    assert found == {False, True}


def test_a_package_clears_for_its_own_programs_and_keeps_for_others(stock, tmp_path):
    source = f'{result_registers.WATCH} {KEY} int main(void) {{ set_key(context, key); LOOK(); puts("set"); }}'
    program, hardened = build(stock, "main", source, "-lt"), tmp_path / "hardened"
    assert main([str(stock), "--add", "libt.so", "--no-cache", "-o", str(hardened)]) == 0
    assert (run(program)[1], run(hardened / "main")[1]) == ([4], [0])
    other = build(hardened, "other", f'#include <stdio.h>\n{READS} int main() {{ printf("%g", use()); }}', "-lt")
    assert run(other)[0] == "4.5"


def test_the_cache_does_not_serve_a_copy_that_was_made_for_other_callers(stock, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, before in (("first", ""), ("second", 'puts("other code");')):
        source = f"{result_registers.WATCH} {KEY} int main(void) {{ {before} set_key(context, key); LOOK(); }}"
        program = build(stock, name, source, "-lt")
        assert main(["app", str(program), "--add", "libt.so", "-o", str(tmp_path / name)]) == 0
        assert run(tmp_path / name / "run", program)[1] == [0]


def test_rax_is_cleared_after_a_void_function_that_is_taken_for_a_scalar(tmp_path):
    build(tmp_path / "stock", "libt.so", "void set_key(long *context, const long *key) { *context = *key; }")
    source = f"{result_registers.WATCH} {KEY} int main(void) {{ set_key(context, key); LOOK(); }}"
    program = build(tmp_path / "stock", "main", source, "-lt")
    assert (run(program)[1], run(app(program, "--returns=scalar"), program)[1]) == ([1], [0])
