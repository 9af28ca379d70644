"""`app`, its `run` and `status`, on a vendor's program."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.building import INCLUDES, need, sample_file, tool
from support.process_memory import secrets_left, waiting
from zeroize_rewrite._batch import cache
from zeroize_rewrite._cli import main
from zeroize_rewrite._system.system_loader import LOADER

RPATH = "-Wl,--disable-new-dtags,-rpath,$ORIGIN/../lib"
LIBRARY = "lib/libvendor.so.1"
VENDOR = sample_file("app_vendor.c")


def library(path=LIBRARY, *flags, compiler="gcc", source=VENDOR):
    """Replaces the file, as a package manager does."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soname = f"-Wl,-soname,{Path(path).name}"
    tool(compiler, "-O2", "-shared", "-fPIC", *INCLUDES, source, *flags, soname, "-o", "new")
    return Path("new").replace(path).absolute()


def program(*flags, path="bin/main", compiler="gcc"):
    Path(path).parent.mkdir(exist_ok=True)
    tool(compiler, sample_file("app_main.c"), "-Wl,--no-as-needed", *flags, "-o", path)
    return path


def source(text):
    path = Path(f"source{len(list(Path().glob('source*.c')))}.c")
    path.write_text(text)
    return path


def run(*command, **env):
    return subprocess.run(command, env=os.environ | env, input="", capture_output=True, text=True)


def record(folder="out"):
    return json.loads(Path(folder, "app.json").read_text())


def hardened(folder="out"):
    return [Path(copy["stock"]).name for copy in record(folder)["copies"]]


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch, workshop):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(workshop.root / "cache"))
    for name in ("LD_LIBRARY_PATH", "LD_PRELOAD", "LD_BIND_NOW", "PYTHONMALLOC"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def command(capsys):
    def command(*words, code=0):
        result = main([*map(str, words)])
        printed = capsys.readouterr()
        assert result == code, printed
        return printed.out + printed.err

    return command


@pytest.fixture
def app(command):
    return lambda *words, code=0, folder="out": command("app", *words, "-o", folder, code=code)


@pytest.fixture
def vendor(app):
    """bin/main, which finds its library by RPATH, hardened into out/."""
    return app(program(library(), RPATH))


def loads_a_copy(*command, **env):
    """A clean memory does not show it, as `run` also wipes the stack before the program waits."""
    with waiting(*command, env=env) as process:
        return b"/copies/" in Path(f"/proc/{process.pid}/maps").read_bytes()


def assert_protected(*command, launcher="out/run", **env):
    assert secrets_left(*command, env=env) > 0
    assert secrets_left(launcher, *command, env=env) == 0
    assert loads_a_copy(launcher, *command, **env)


def test_the_summary_leads_with_the_verdict_and_says_why(vendor):
    assert vendor.splitlines()[:2] == [
        "Hardened 1 library, and freed memory is wiped in the whole process,"
        " but some result registers are not cleared.",
        "  libvendor.so.1 has constants of SHA-2",
    ]
    (copy,) = record()["copies"]
    report = json.loads(Path("out", copy["report"]).read_text())
    assert (report["written"], report["output"]["sha256"]) == (True, cache.file_digest(Path("out", copy["copy"])))


def test_the_copy_is_loaded_in_spite_of_an_rpath(vendor):
    assert_protected("bin/main")
    assert loads_a_copy("out/run", "sh", "-c", "cd /; exec $0", Path("bin/main").absolute())


@pytest.mark.parametrize("path", ["{}/lib/libvendor.so.1", "./lib/../lib/libvendor.so.1", "$ORIGIN/../" + LIBRARY])
def test_the_copy_is_loaded_by_a_path(app, path):
    app(program(), library())
    assert_protected("bin/main", path.format(Path.cwd()))


def test_a_library_still_finds_itself_and_its_neighbours(app):
    helper = library("helpers/libhelper.so", source=source("int helper(void) { return 40; }"))
    module = library("a/b/module.so", "-DHELPER", helper, "-Wl,-rpath,$ORIGIN/../../helpers")
    app(program(), module)
    for path in (str(module), f"{Path.cwd()}{'/a/..' * 60}/a/b/module.so"):
        assert_protected("bin/main", path, EXPECT_VERSION="41", EXPECT_PLACE=path)


def test_another_library_of_the_same_name_is_left_alone(vendor):
    other = program(library("other/libvendor.so.1", "-DVERSION=7"), "-Wl,-rpath,$ORIGIN", path="other/main")
    assert not loads_a_copy("out/run", other, EXPECT_VERSION="7")


@pytest.mark.parametrize("name", ["moved", "it's a \"%$(touch x) é", "-dash"])
def test_the_folder_can_be_moved(vendor, command, name):
    Path("out").rename(name)
    Path("link").symlink_to(f"{name}/run")
    assert loads_a_copy(f"./{name}/run", "bin/main") and loads_a_copy("./link", "bin/main")
    with waiting("./link", "bin/main") as process:
        command("status", f"./{name}", "--pid", process.pid)
    assert not Path("x").exists()


@pytest.mark.parametrize("name", ["a:b", "a;b", "$LIB", "long" * 55])
def test_a_place_that_the_loader_cannot_take_is_refused(vendor, app, name):
    assert "the loader" in app("bin/main", folder=name, code=2)
    Path("out").rename(name)
    done = run(f"./{name}/run", "echo", "ran")
    assert (done.returncode, done.stdout, "move this folder" in done.stderr) == (125, "", True)


def test_a_hostile_path_stays_text(app):
    folder = os.fsdecode(b"l'$(touch x)\"\n\x1b[2J@COPIES@\xff")
    path = library(f"{folder}/libvendor.so.1")
    app(program(), path)
    assert_protected("bin/main", path)
    library(path, "-DVERSION=2")
    assert "\x1b" not in run("out/run", "true").stderr != ""
    assert not Path("x").exists()


def test_run_is_only_an_exec(vendor):
    assert run("out/run", "sh", "-c", 'printf "<%s>" "$@"; exit 7', "sh", "a b", "", "*").stdout == "<a b><><*>"
    assert [run("out/run", *words).returncode for words in (["sh", "-c", "exit 7"], ["absent"], [])] == [7, 127, 125]
    assert run("out/run", "--", "/bin/true", PATH="").returncode == 0
    once, twice = (sorted(run(*launchers, "env").stdout.splitlines()) for launchers in (["out/run"], ["out/run"] * 2))
    assert once == twice
    assert {line.partition("=")[0] for line in once} - {*os.environ} == {
        "LD_AUDIT",
        "LD_PRELOAD",
        "GLIBC_TUNABLES",
    }


def test_the_environment_arrives_whole(vendor):
    odd = {"db.host": "it's\n$(touch x) \\ \udcff", "-u": "", "folder": "mine"}
    done = subprocess.run(["out/run", "env", "-0"], env=odd, capture_output=True)
    assert {os.fsencode(f"{name}={value}") for name, value in odd.items()} <= set(done.stdout.split(b"\0"))
    assert not Path("x").exists()


def test_two_folders_can_be_nested(vendor, app):
    module = library("module.so", "-DVERSION=2")
    app(module, folder="second")
    for between in ([], ["env", "-i"]):
        with waiting("second/run", "out/run", *between, "bin/main", module) as process:
            maps = Path(f"/proc/{process.pid}/maps").read_text()
            assert "/out/copies/" in maps and "/second/copies/" in maps
    assert run("second/run", "out/run", "env", "-i", "A=1", "/usr/bin/env").stdout == "A=1\n"


def test_an_update_is_never_masked(vendor, app, command):
    stock = Path(LIBRARY)
    before = stock.stat()
    with waiting("out/run", "bin/main") as older:
        content = library("next/libvendor.so.1", "-DVERSION=2").read_bytes()
        assert len(content) == before.st_size
        stock.write_bytes(content)  # the same inode, size and time
        os.utime(stock, ns=(before.st_atime_ns, before.st_mtime_ns))
        done = run("out/run", "bin/main", EXPECT_VERSION="2")
        assert (done.returncode, done.stderr.count("libvendor.so.1 has changed")) == (0, 1)
        assert run("out/run", "--check").returncode == 1
        assert "libvendor.so.1 has changed" in command("status", "out", code=1)
        app("bin/main")
        assert "another copy of libvendor.so.1" in command("status", "out", "--pid", older.pid, code=1)
    assert_protected("bin/main", EXPECT_VERSION="2")
    assert [len(list(Path("out", name).iterdir())) for name in ("copies", "reports")] == [1, 1]
    command("status", "out")


def test_a_child_gets_an_update_that_came_after_run(vendor):
    update = library("next/libvendor.so.1", "-DVERSION=2")
    assert run("out/run", "sh", "-c", f"mv {update} lib && bin/main", EXPECT_VERSION="2").returncode == 0


def test_the_same_bytes_in_a_new_file_are_no_update(vendor, command):
    library()
    assert_protected("bin/main")
    command("status", "out")


def test_status_sees_a_library_that_now_comes_first(vendor, command):
    library("lib/glibc-hwcaps/x86-64-v2/libvendor.so.1", "-DVERSION=2")
    assert run("out/run", "bin/main", EXPECT_VERSION="2").returncode == 0
    assert "x86-64-v2/libvendor.so.1 has constants of SHA-2, and has no copy" in command("status", "out", code=1)


def test_a_lost_copy_leaves_the_program_working(vendor, command):
    Path("out", record()["copies"][0]["copy"]).unlink()
    done = run("out/run", "bin/main")
    assert (done.returncode, "cannot be read" in done.stderr) == (0, True)
    assert "missing or damaged" in command("status", "out", code=1)


def test_status_of_a_process(vendor, command):
    with waiting("out/run", "bin/main") as under, waiting("bin/main") as stock:
        assert "1 of 1" in command("status", "out", "--pid", under.pid)
        assert "has loaded the stock" in command("status", "out", "--pid", stock.pid, code=1)
    assert "no such process" in command("status", "out", "--pid", stock.pid, code=2)
    with waiting("out/run", "sh", "-c", "echo done; read x || true") as other:
        assert "none of the copies" in command("status", "out", "--pid", other.pid, code=1)


@pytest.mark.parametrize("content", [None, "", "[]", '{"format": "zeroize-rewrite/app", "version": 2}', "[" * 9999])
def test_status_of_something_else(command, content):
    if content is not None:
        Path("app.json").write_text(content)
    assert "app.json" in command("status", ".", code=2)


def test_a_record_saved_by_an_editor_reads_the_same(vendor, command):
    text = Path("out/app.json").read_text().replace("\n", "\r\n")
    Path("out/app.json").write_text(text, "utf-8-sig")
    command("status", "out")
    Path("out/app.json").write_text(text, "utf-16")
    assert "UTF-8" in command("status", "out", code=2)


def test_the_settings_for_systemd(vendor, command):
    need("systemd-analyze")
    folder = Path("out").rename('100% "a"').absolute()
    unit = run(folder / "run", "--systemd").stdout
    Path("a.service").write_text(f"{unit}ExecStart=/bin/true\n")
    checked = run("systemd-analyze", "verify", "./a.service", SYSTEMD_LOG_LEVEL="debug")
    dumped = [line.strip() for line in checked.stdout.splitlines()]
    settings = dict(line.removeprefix("Environment: ").split("=", 1) for line in dumped if "Environment: " in line)
    assert settings["LD_AUDIT"].startswith(f"{folder}/")
    with waiting("bin/main", env=settings) as process:
        command("status", folder, "--pid", process.pid)


def test_a_running_process_names_its_modules(app):
    module = library("module.so")
    assert "no library with crypto was found" in app(program(), code=1)
    with waiting("bin/main", module) as process:
        app("--pid", process.pid)
    assert_protected("bin/main", module)
    with waiting("out/run", "bin/main", module) as process:
        app("--pid", process.pid, folder="again")
    assert record("again")["copies"] == record()["copies"]


def test_a_script_stands_for_its_interpreter(app, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    program(library(), RPATH)
    Path("script").write_bytes(b"#!/usr/bin/env -S A=1 main -x\r\n")
    for name in ("script", "main"):
        app(name)
        assert hardened() == ["libvendor.so.1"]


def test_add_and_drop(app):
    plain = library("lib/libplain.so.2", source=source("int plain(void) { volatile int x = 1; return x; }"))
    program(library(), plain, RPATH)
    verdict = app("bin/main", "--add", "libplain", "--drop", "libvendor.so", "--signals=ignore").splitlines()[0]
    assert ", but 1 file is dropped" in verdict and "the wipe is weakened" in verdict
    assert hardened() == ["libplain.so.2"]
    assert "loads no such library" in app("bin/main", "--drop", "libabsent", code=2)
    assert "both" in app("bin/main", "--add", plain, "--drop", "libp*", code=2)
    assert "C library" in app("bin/main", "--add", "libc.so.6", code=2)


def test_one_refusal_does_not_end_the_batch(app, command):
    sealed = library("lib/libsealed.so", "-DVERSION=2")
    Path("lib/.libsealed.so.hmac").touch()
    printed = app(program(library(), sealed, RPATH), code=1)
    assert "gap: libsealed.so has constants of SHA-2, but stays stock: it checks its own integrity" in printed
    assert hardened() == ["libvendor.so.1"]
    command("status", "out")
    assert "name that library" in app("bin/main", "--ignore-integrity", code=2)
    app("bin/main", "--ignore-integrity", "--add", "libsealed")
    assert hardened() == ["libvendor.so.1", "libsealed.so"]


@pytest.mark.parametrize(
    ("flags", "gap"),
    [
        (["-static"], "main is linked statically"),
        ([sample_file("bump_allocator.c")], "main has a `free` of its own"),
    ],
)
def test_what_no_copy_can_mend_is_a_gap(app, flags, gap):
    printed = app(program(*flags), library(), code=1)
    assert printed.startswith("Hardened 1 library, with 1 gap (exit 1)")
    assert f"gap: {gap}" in printed


def own_crypto(*flags):
    Path("bin").mkdir(exist_ok=True)
    tool("gcc", "-O2", "-s", "-pthread", sample_file("program.c"), sample_file("chacha20.c"), *flags, "-o", "bin/main")
    return "bin/main"


def test_a_program_with_crypto_of_its_own_is_started_as_its_copy(app, command):
    assert app(own_crypto()).startswith("Hardened 1 program, and freed memory is wiped")
    assert secrets_left("bin/main", "direct") and not secrets_left("out/run", "bin/main", "direct")
    Path("bin/alias").symlink_to("main")
    with waiting("out/run", "alias", "direct", env={"PATH": f"{Path('bin').absolute()}:{os.defpath}"}) as process:
        assert Path(f"/proc/{process.pid}/cmdline").read_bytes() == b"alias\0direct\0"
        assert record()["copies"][0]["copy"] in Path(f"/proc/{process.pid}/maps").read_text()
        command("status", "out", "--pid", process.pid)
        app("--pid", process.pid, folder="again")
        assert record("again")["copies"][0]["stock"] == str(Path("bin/main").absolute())
    with waiting("bin/main", "direct") as process:
        assert "it has loaded the stock" in command("status", "out", "--pid", process.pid, code=1)
    own_crypto("-O1")
    updated = run("out/run", "bin/main", "direct")
    assert (updated.stdout, updated.returncode) == ("done\n", 0) and "main has changed" in updated.stderr


@pytest.mark.parametrize("linking", ["-pie", "-static"])
@pytest.mark.parametrize("line", ["#!{main}", "#! {main}  -o p ", "#!/usr/bin/env main"])
def test_a_script_runs_under_the_copy_of_its_interpreter(app, line, linking):
    text = """#include <stdio.h>
    #include <unistd.h>
    int main(int count, char **words) {
        char own[9999] = "";
        for (int n = 0; n < count; n++) puts(words[n]);
        return !fread(own, 1, 9998, fopen("/proc/self/maps", "r")) || fputs(own, stderr) < 0;
    }"""
    Path("bin").mkdir()
    tool("gcc", "-O2", linking, source(text), sample_file("chacha20.c"), "-o", "bin/main")
    Path("script").write_text(line.format(main=Path("bin/main").absolute()) + "\n")
    Path("script").chmod(0o755)
    app("bin/main", code=linking == "-static")
    path = f"{Path('bin').absolute()}:{os.defpath}"
    stock, copy = run("./script", "a b", PATH=path), run("out/run", "./script", "a b", PATH=path)
    assert copy.stdout == stock.stdout and "/copies/" in copy.stderr and "/copies/" not in stock.stderr


def test_a_program_can_be_dropped_and_a_setuid_one_gets_no_copy(app):
    app(own_crypto(), "--drop", "main")
    assert hardened() == []
    Path("bin/main").chmod(0o4755)
    assert "a copy would lose its privileges" in app("bin/main", code=1)


def test_more_gaps(app):
    allocator = library("lib/libbump.so", "-fno-builtin", source=sample_file("bump_allocator.c"))
    Path(program(library(), allocator, library("gone/libgone.so"), RPATH)).chmod(0o4755)
    printed = app("bin/main", code=1)
    for gap in (
        "libgone.so, which main needs",
        "the heap is not wiped: `free` comes from libbump.so",
        "main is setuid",
    ):
        assert f"gap: {gap}" in printed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a program"),
        ([""], "is empty"),
        (["absent"], "no such file"),
        (["/etc"], "not a regular file"),
        (["/etc/passwd"], "not an ELF file"),
        (["--pid", "0"], "no such process"),
        (["sh", "--policy", "absent.toml"], "absent.toml"),
    ],
)
def test_bad_input_writes_nothing(app, words, cause):
    assert cause in app(*words, code=2)
    assert not Path("out").exists()


def test_a_users_files_are_not_overwritten(vendor, app):
    Path("out/reports/mine.json").touch()
    app("bin/main")
    assert Path("out/reports/mine.json").exists()
    Path("run").write_text("mine")
    assert "did not write" in app("bin/main", folder=".", code=2)


def test_the_cache_serves_only_the_same_inputs(app, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    helper = library("lib/libhelper.so", source=source("int helper(void) { return 1; }"))
    program(library(LIBRARY, "-DHELPER", helper), RPATH, "-Wl,-rpath-link,lib")

    def is_cached(*words):
        return "from the cache" in app("bin/main", *words)

    assert [is_cached(), is_cached(), is_cached("--no-cache")] == [False, True, False]
    for entry in Path("cache").rglob("app-*/*"):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert not is_cached()
    assert not is_cached("--step", "16")
    for result in ("scalar", "int"):
        Path("p.toml").write_text(f'version = 1\n[[function]]\nmatch = "vendor_*"\nreturns = "{result}"')
        assert not is_cached("--policy", "p.toml")
    library("lib/libhelper.so", source=source("int helper(void) { volatile int x[500]; return x[0] = 1; }"))
    assert [is_cached(), is_cached()] == [False, True]
    monkeypatch.setattr(cache, "tool_digest", lambda: "another")
    assert not is_cached()


def test_any_change_to_the_tool_changes_its_digest(monkeypatch, tmp_path):
    package = Path(shutil.copytree(cache.zeroize_patches.__path__[0], tmp_path / "package"))
    monkeypatch.setattr(cache.zeroize_patches, "__path__", [str(package)])
    assert cache.tool_digest.__wrapped__() == cache.tool_digest.__wrapped__() != ""
    before = cache.tool_digest.__wrapped__()
    for changed in (package / "errors.py", *package.glob("runtime/built/*")):
        changed.write_text("")
        assert cache.tool_digest.__wrapped__() != before
        before = cache.tool_digest.__wrapped__()
    assert changed.parent.name == "built"


def test_a_cache_that_cannot_be_written_costs_only_time(app, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    app(library())
    assert hardened() == ["libvendor.so.1"]


@pytest.mark.parametrize(("compiler", "flag"), [("gcc", "-m32"), ("gcc", "-static"), ("musl-gcc", "-O2")])
@pytest.mark.parametrize("folder", ["out", "with space"])
def test_other_kinds_of_children_run_as_before(vendor, compiler, flag, folder):
    text = '#include <stdio.h>\n#include <stdlib.h>\nint main(void) { free(malloc(9)); return puts("ran") < 0; }'
    tool(compiler, flag, source(text), "-o", "child")
    Path("out").rename(folder)
    done = run(f"{folder}/run", "sh", "-c", "./child; true")
    assert (done.stdout, done.stderr) == ("ran\n", "")


def test_a_child_that_gains_privileges_runs_as_before(vendor):
    group = 1 if os.geteuid() == 0 else max(os.getgroups(), key=lambda group: group != os.getegid(), default=-1)
    tool("gcc", source("#include <sys/auxv.h>\nint main(void) { return getauxval(AT_SECURE); }"), "-o", "child")
    os.chown("child", -1, group)
    os.chmod("child", 0o2755)
    if run("./child").returncode == 0:
        pytest.skip("no setgid program can be made here")
    done = run("out/run", "./child")
    assert (done.returncode, done.stderr) == (1, "")


def test_a_thread_with_the_least_stack_is_started_and_wiped(vendor):
    tool("gcc", "-O1", "-pthread", "-Wl,-z,now", *INCLUDES, sample_file("whole_process.c"), "-o", "child")
    assert secrets_left("./child", "least_stack") > secrets_left("out/run", "./child", "least_stack") == 0


def test_a_child_can_ask_for_a_fixed_place_for_a_librarys_storage(vendor):
    shared = library("lib/libshared.so", source=source("__thread char big[30000];"))
    tool("patchelf", "--set-rpath", "/" + "long" * 999, shared)
    tool(
        "gcc", source("extern __thread char big[]; int main(void) { return big[9]; }"), shared, RPATH, "-o", "bin/child"
    )
    done = run("out/run", "bin/child")
    assert (done.returncode, done.stderr) == (0, "")


def test_a_child_over_jemalloc_has_room_for_its_thread_local_storage(vendor):
    assert_protected("bin/main", LD_PRELOAD="libjemalloc.so.2")


@pytest.mark.parametrize(
    ("text", "uses_audit"),
    [
        ('__thread char big[50000] __attribute__((tls_model("initial-exec"))); int f(void) { return big[9]; }', True),
        ('_Alignas(256) __thread int x __attribute__((tls_model("initial-exec"))); int f(void) { return x; }', False),
        (
            "__thread int calls; void *__libc_malloc(unsigned long);"
            "void *malloc(unsigned long size) { return calls++, __libc_malloc(size); }",
            False,
        ),
    ],
    ids=["large", "aligned", "in-malloc"],
)
def test_awkward_thread_local_storage(app, text, uses_audit):
    awkward = library("lib/libawkward.so", source=source(text))
    app(program(library(), RPATH), folder="unaware")
    done = run("unaware/run", "sh", "-c", "cat /proc/$$/comm; exit 7", LD_PRELOAD=str(awkward))
    assert (done.returncode, done.stdout, "rules out LD_AUDIT" in done.stderr) == (7, "sh\n", not uses_audit)
    Path("script").write_text('#!/bin/sh -e\necho "$0" "$@"')
    Path("script").chmod(0o755)
    assert run("unaware/run", "./script", "a", LD_PRELOAD=str(awkward)).stdout == "./script a\n"
    if uses_audit:
        assert_protected("bin/main", launcher="unaware/run", LD_PRELOAD=str(awkward))
    by_loader = run("unaware/run", LOADER, "/bin/echo", "/bin/touch", "x", LD_PRELOAD=str(awkward))
    assert ("rules out" in by_loader.stderr, Path("x").exists()) == (False, False)
    printed = app(program(library(), awkward, "-Wl,-rpath,$ORIGIN/../lib"), code=0 if uses_audit else 1)
    assert ("LD_AUDIT cannot be used" not in printed) == uses_audit
    assert_protected("bin/main")
    library(LIBRARY, "-DVERSION=2")
    assert run("out/run", "bin/main", EXPECT_VERSION="2").returncode == 0


def test_a_librarys_folder_adds_no_entry_to_the_search_path(app):
    text = '_Alignas(256) __thread int x __attribute__((tls_model("initial-exec"))); int f(void) { return x; }'
    main = program(library("lib/libawkward.so", source=source(text)), RPATH)
    module = library("a:b/module.so", "-Wl,-rpath,$ORIGIN/../lib")
    assert "cannot take a path with ':'" in app(main, module, code=2)
    assert not Path("out").exists()


def test_lazy_binding_is_off_only_where_that_is_safe(app):
    def is_bound_at_load(*launcher):
        printed = run(*launcher, "bin/main", LD_DEBUG="bindings,files").stderr
        return "symbol `dlerror'" in printed.rpartition("initialize program: bin/main")[0]  # which it never calls

    printed = app(program(library(LIBRARY, "-DOPEN_IMPORT"), RPATH, "-Wl,-z,lazy,--allow-shlib-undefined"))
    assert "lazy binding stays on for libvendor.so.1" in printed
    assert (is_bound_at_load(), is_bound_at_load("out/run")) == (False, True)
    assert_protected("bin/main")
    unknown = library("unknown.so", "-DOPEN_IMPORT", "-DVERSION=2")
    assert run("out/run", "bin/main", unknown).returncode == 0


@pytest.mark.parametrize(("extra", "expected"), [("", "malloc"), ("int _Py_MergeZeroLocalRefcount;", "")])
def test_pythons_allocator(app, extra, expected):
    python = library("lib/libpython.so", source=source(f"void Py_Initialize(void) {{}} {extra}"))
    app(program(library(), python, RPATH), code=0 if expected else 1)
    shown = "out/run", "sh", "-c", "printf %s $PYTHONMALLOC"
    assert (run(*shown).stdout, run(*shown, PYTHONMALLOC="debug").stdout) == (expected, "debug")


def test_a_program_for_musl(app, command):
    module = library("module.so", "-DVERSION=2", compiler="musl-gcc")
    app(program(library(compiler="musl-gcc"), RPATH, compiler="musl-gcc"), module)
    Path("out").rename("moved")
    assert_protected("bin/main", launcher="moved/run")
    assert_protected("bin/main", module, launcher="moved/run")
    with waiting("moved/run", "bin/main") as process:
        command("status", "moved", "--pid", process.pid)
    other = program(library("other/libvendor.so.1", "-DVERSION=7"), "-Wl,-rpath,$ORIGIN", path="other/main")
    assert run("moved/run", other, EXPECT_VERSION="7").returncode == 0
    for path in (LIBRARY, module):
        library(path, "-DVERSION=3", compiler="musl-gcc")
    for words in ([], [module]):
        assert run("moved/run", "bin/main", *words, EXPECT_VERSION="3").returncode == 0


def test_help_loads_no_engine():
    script = "import sys; from zeroize_rewrite._cli import main; main(['app', '-h']); main(['status', '-h'])"
    script += "; print('loaded', {'lief', 'capstone', 'numpy'} & {*sys.modules})"
    assert tool(sys.executable, "-c", script).endswith("loaded set()\n")
