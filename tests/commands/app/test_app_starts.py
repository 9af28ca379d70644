"""However a program is started under `run`, it has its copies, and cannot tell from how it was started."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.building import INCLUDES, need, sample_file, tool
from support.packing import command
from support.process_memory import waiting
from zeroize_rewrite._cli import main

from tools.fetch import conda_packages

__all__ = ["command"]
COVERED = "program library wipe"
WAYS = "execve execle execvpe fexecve execv execvp execl execlp vfork posix_spawn posix_spawnp system popen null"
WAYS += " syscall syscall_at"
SOURCES = sample_file("app_starts.c"), sample_file("chacha20.c")


def compiler_for(libc):
    if libc != "glibc-2.28":
        return ["musl-gcc" if libc == "musl" else "gcc"]
    need("micromamba")
    root = conda_packages("sysroot_linux-64=2.28") / "x86_64-conda-linux-gnu/sysroot"
    folders = root / "lib64", root / "usr/lib64"
    search = [f"-{flag}{folder}" for folder in folders for flag in "BL"]
    return [
        "gcc",
        f"--sysroot={root}",
        *search,
        f"-Wl,-I{folders[0]}/ld-2.28.so,--disable-new-dtags,-rpath,{folders[0]}",
    ]


@pytest.fixture
def enter(workshop, monkeypatch):
    """Goes to a folder with bin/main, which has crypto of its own and finds its library by $ORIGIN, and out/."""

    def enter(libc="glibc", *flags):
        def make(directory):
            monkeypatch.chdir(directory)
            compiler = [*compiler_for(libc), "-O2", "-w", *INCLUDES]
            for folder in ("bin", "lib"):
                Path(folder).mkdir()
            tool(*compiler, "-shared", "-fPIC", sample_file("app_vendor.c"), "-o", "lib/libvendor.so")
            library = [] if "-static" in flags else ["-Wl,--no-as-needed,-rpath,$ORIGIN/../lib", "-Llib", "-lvendor"]
            tool(*compiler, *SOURCES, *flags, *library, "-ldl", "-o", "bin/main")
            assert main(["app", "bin/main", "-o", "out"]) == ("-static" in flags)
            return directory

        monkeypatch.setenv("XDG_CACHE_HOME", str(workshop.root / "cache"))
        monkeypatch.chdir(workshop.once("starts", (libc, flags), make))

    return enter


@pytest.fixture(params=["glibc", "musl", pytest.param("glibc-2.28", marks=pytest.mark.slow)])
def libc(request, enter):
    enter(request.param)
    return request.param


def run(*command, **env):
    done = subprocess.run(command, env={"PATH": os.defpath, **env}, input="", capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def assert_as_stock(*command, mapped=COVERED, launcher="out/run"):
    """For a command that gives the program an environment of its own."""
    code, printed, stock_mapped = run(*command)
    assert (code, "page 4096\n" in printed, stock_mapped) == (0, True, "")
    assert run(launcher, *command) == (0, printed, mapped)


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("way", WAYS.split())
def test_a_child_is_covered_and_sees_only_the_environment_that_it_is_given(libc, way):
    for entries in ([], ["A=it's", "LD_PRELOAD=", "LD_LIBRARY_PATH=/absent", "GLIBC_TUNABLES=glibc.malloc.top_pad=1"]):
        assert_as_stock("bin/main", way, "bin/main", *entries)


def test_a_child_passes_the_cover_on(libc):
    entries = [f"N{number}=" for number in range(3000)]  # more than fit on the stack
    assert_as_stock("env", "-i", "bin/main", "posix_spawn", "bin/main", *entries)
    assert_as_stock("bin/main", "vfork", "bin/main", *entries)


def test_a_program_behind_a_script_is_covered(libc, tmp_path):
    program = Path("bin/main").absolute()
    for text in (
        f"#!{program}\n",
        f"#!/bin/sh\ncd /; exec {program}\n",
        f"#!/bin/sh\nunset LD_AUDIT; {program}; exit\n",
    ):
        code, printed, mapped = run("out/run", script(tmp_path / "start", text))
        assert (code, printed.splitlines()[0], mapped) == (0, f"exe {program}", COVERED)


@pytest.mark.parametrize("flags", [["-no-pie"], ["-fuse-ld=lld"], ["-Wl,-z,noseparate-code"], ["-DOLD_SPAWN"]])
def test_other_layouts(enter, flags):
    enter("glibc", *flags)
    assert_as_stock("bin/main", "posix_spawn", "bin/main")
    assert_as_stock("setarch", "-R", "bin/main", "execve", "bin/main")  # the heap then begins where the program ends


def test_an_old_programs_posix_spawn_still_gives_a_script_to_the_shell(enter, tmp_path):
    bare = script(tmp_path / "bare", "exec bin/main\n")
    enter("glibc", "-DOLD_SPAWN")
    assert_as_stock("bin/main", "posix_spawn", bare)
    enter("glibc")
    assert (
        run("out/run", "bin/main", "posix_spawn", bare) == run("bin/main", "posix_spawn", bare) == (1, "error 8\n", "")
    )


def test_the_heap_wipe_stays_in_front_of_an_allocator_that_a_script_preloads(enter):
    enter()
    shown = run("out/run", "sh", "-c", "LD_PRELOAD=libjemalloc.so.2:$LD_PRELOAD LD_DEBUG=bindings exec bin/main")
    assert re.search(r"file \S+libc.so.6 \S+ to \S+zeroize-wipe.so \S+ normal symbol .free'", shown[2])
    assert "variable LD_PRELOAD=libjemalloc.so.2:/" in shown[1]


@pytest.mark.parametrize("libc", ["glibc", "musl"])
def test_a_program_that_is_given_to_the_loader_runs_as_its_copy(enter, libc):
    enter(libc)
    loader = re.search(r"interpreter: (.*)]", tool("readelf", "-l", "bin/main"))[1]

    def seen(*words):
        code, printed, mapped = run(*words)
        return code, re.findall(r"(?m)^(?:exe|word|name) [^,\n]*", printed), mapped.removeprefix("program ")

    for options in ([], ["--" if libc == "musl" else "--inhibit-cache"], ["--argv0", "other"]):
        for word in ("", "long" * 3000):
            words = loader, *options, "bin/main", word
            assert seen("out/run", *words) == (0, seen(*words)[1], "library wipe")
            assert re.search(r"/copies/\S+/main\n", run("out/run", *words, SHOW_MAPS="")[1])
    assert "libvendor" in run("out/run", loader, "--list", "bin/main")[1]


def test_a_child_can_be_left_alone(libc):
    assert_as_stock("bin/main", "execve", "bin/main", "ZEROIZE_REWRITE_LEAVE_ALONE=", mapped="")


def test_a_folder_with_a_space(libc, tmp_path):
    folder = shutil.copytree("out", tmp_path / "it's here", symlinks=True)
    for way in ("execve", "system"):
        assert_as_stock("bin/main", way, "bin/main", launcher=folder / "run")


def test_a_child_that_cannot_reach_the_folder_hears_no_complaint(enter, tmp_path):
    enter()
    folder = shutil.copytree("out", tmp_path / "out", symlinks=True)
    leaves = "import os, sys; os.rename(sys.argv[1], sys.argv[1] + '.gone'); os.execve('bin/main', ['main'], {})"
    assert run(folder / "run", "/usr/bin/python3", "-c", leaves, folder)[::2] == (0, "")


def test_an_environment_that_only_just_fits_is_passed_on_as_it_is(enter):
    enter()
    longest = "LD_PRELOAD=".ljust(32 * 4096 - 1, ":")
    assert_as_stock("bin/main", "execve", "bin/main", longest, mapped="")


def test_a_default_reaches_a_child_without_showing(enter):
    enter("glibc", "-Dchacha20_xor=Py_Initialize", "-rdynamic")
    assert_as_stock("bin/main", "execve", "bin/main", mapped=f"{COVERED} malloc")
    assert run("out/run", "env", "-i", "bin/main", PYTHONMALLOC="debug")[2] == f"{COVERED} debug"
    assert run("out/run", "env", "-u", "PYTHONMALLOC", "bin/main")[2] == COVERED


def test_a_static_program_is_executed_as_its_copy(enter):
    enter("glibc", "-static")
    starter = "/usr/bin/python3", "-c"
    for words in (
        ["bin/main"],
        ["sh", "-c", "bin/main; exit"],
        ["env", "-i", "PATH=absent:bin", "main"],
        [*starter, "import os; os.execve(os.open('bin/main', os.O_RDONLY), ['main'], {})"],
        [*starter, "import os; os.posix_spawn('bin/main', ['main'], {}); os.wait()"],
    ):
        assert run("out/run", *words)[::2] == (0, "program ")


def test_a_child_starts_with_no_new_kind_of_system_call(enter, tmp_path):
    """So it also starts under a seccomp filter that it inherits."""

    def kinds(*launcher):
        tool("strace", "-o", tmp_path / "trace", *launcher, "bin/main", "execve", "bin/main")
        return set(re.findall(r"(?m)^(\w+)\(", (tmp_path / "trace").read_text().partition('execve("bin/main"')[2]))

    enter()
    assert kinds("out/run") == kinds() != set()


@pytest.fixture
def waiter(command):
    """bin/main, which waits, and out/."""
    Path("bin").mkdir()
    tool("gcc", "-O2", "-g", "-pthread", sample_file("program.c"), sample_file("chacha20.c"), "-o", "bin/main")
    command("app", "bin/main", "-o", "out")


def test_others_see_the_stock_program_and_status_sees_the_copy(waiter, command):
    with waiting("out/run", "sh", "-c", "exec bin/main direct") as process:
        assert Path(f"/proc/{process.pid}/exe").samefile("bin/main")
        assert Path(f"/proc/{process.pid}/comm").read_text() == "main\n"
        assert "1 of 1" in command("status", "out", "--pid", process.pid)
        assert re.search(r"#\d+ .* main \(", tool("gdb", "-nx", "-batch", "-p", str(process.pid), "-ex", "bt"))


def test_without_proc(waiter):
    isolated = "unshare", "--mount", "--map-root-user"
    if run(*isolated, "true")[0]:
        pytest.skip("no mount namespace can be made here")
    with waiting(*isolated, "sh", "-c", "mount -t tmpfs none /proc && exec out/run bin/main direct") as process:
        assert "/copies/" in Path(f"/proc/{process.pid}/maps").read_text()


def test_a_debugger_that_starts_the_program_gets_the_copy(waiter):
    steps = [word for step in ("set breakpoint pending on", "break main", "run", "info proc") for word in ("-ex", step)]
    printed = tool("gdb", "-nx", "-batch", *steps, "--args", "out/run", "bin/main", "direct", input="")
    assert re.search(r"(?s)Breakpoint 1, main .*exe = '\S+/copies/", printed)


def test_an_update_of_the_program_reaches_a_child(waiter):
    tool("gcc", "-O1", *SOURCES, "-w", "-o", "next")
    assert run("out/run", "sh", "-c", "mv next bin/main; bin/main")[::2] == (0, "wipe")


def test_the_bytes_are_compared_unless_the_kernel_says_that_the_file_is_untouched(waiter, command):
    def is_compared():
        tool("strace", "-o", "trace", "-e", "openat", "out/run", "bin/main", "direct", input="")
        return '/stock"' in Path("trace").read_text()

    for times, expected in (((1, 1), False), (None, True)):  # the second makes both times alike, as in an image
        os.utime("bin/main", times)
        assert is_compared()
        command("app", "bin/main", "-o", "out")
        assert is_compared() == expected


def test_an_exception_passes_the_copys_trampolines(command):
    tool("g++", "-O2", *INCLUDES, sample_file("throws.cpp"), "-o", "main")
    command("app", "./main", "--add", "./main", "--entry", "own_*", "-o", "out")
    with waiting("out/run", "sh", "-c", "exec ./main") as process:
        assert "/copies/" in Path(f"/proc/{process.pid}/maps").read_text()
