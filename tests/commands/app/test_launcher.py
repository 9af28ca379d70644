"""A command under `run` starts in the state that it would have had without."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.building import need, sample_file, tool
from zeroize_patches.runtime import build
from zeroize_rewrite._app.launch import Launch
from zeroize_rewrite._app.launcher import folder_settings, systemd_settings
from zeroize_rewrite._batch.settings import with_settings
from zeroize_rewrite._cli import main

DOCUMENTED = (b"LD_AUDIT=", b"LD_PRELOAD=", b"GLIBC_TUNABLES=")
# Prints all that a process inherits. With `odd` it first changes all that, and executes the other arguments.
STATE = r"""
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static int execute_in_odd_state(char **command) {
    char *variables[] = {"db.host=it's\n\xff", "no value", "=", "A=1", "A=2", "IFS=x", "PWD=/absent", "OPTIND=x", "_=",
                         "PS1=$(x)", "PPID=0", "SHLVL=7", "LD_PRELOADED=", "PATH=bin", NULL};
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    for (int number = 1; number < NSIG; number++)
        if (number != SIGUSR1) signal(number, SIG_IGN);
    raise(SIGUSR1);
    umask(0123);
    alarm(9999);
    for (int number = 9; number < 13; number++) dup2(1, number);
    close(0);
    close(2);
    return execve(*command, command, variables);
}

int main(int count, char **words, char **variables) {
    if (count > 2 && !strcmp(words[1], "odd")) return execute_in_odd_state(words + 2);
    for (int number = 0; number < 99; number++) printf("%d ", fcntl(number, F_GETFD));
    struct rusage children;
    getrusage(RUSAGE_CHILDREN, &children);
    printf("\nalarm %d, children's faults %ld\n", alarm(0) > 0, children.ru_minflt);
    char line[999];
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        if (strstr(line, "Pnd") || strstr(line, "SigBlk") || strstr(line, "SigIgn") || strstr(line, "Umask"))
            fputs(line, stdout);
    while (*words) puts(*words++);
    while (*variables) puts(*variables++);
}
"""


@pytest.fixture(autouse=True)
def place(workshop, tmp_path, monkeypatch):
    """bin/copied has a copy in out/, and bin/plain has none."""

    def make(directory):
        (directory / "bin").mkdir()
        for name in ("copied", "plain"):
            tool("gcc", "-O2", sample_file("chacha20.c"), "-xc", "-", "-o", directory / "bin" / name, input=STATE)
        assert main(["app", str(directory / "bin/copied"), "--no-cache", "-o", str(directory / "out")]) == 0
        return directory

    made = workshop.once("launcher", (), make)
    monkeypatch.chdir(tmp_path)
    Path("bin").symlink_to(made / "bin")
    shutil.copytree(made / "out", "out", symlinks=True)


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **keywords)
    return done.returncode, done.stdout, done.stderr


def executable(path, content):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(content)
    Path(path).chmod(0o755)


@pytest.mark.parametrize("is_odd", [False, True])
@pytest.mark.parametrize("name", ["plain", "copied"])
@pytest.mark.parametrize("line", [None, "#!bin/{} -a  b ", "#!bin/{} " + "long" * 99])
def test_the_command_inherits_everything(name, line, is_odd):
    if line:
        executable("script", line.format(name).encode() + b"\n")
    command = ["./script" if line else f"bin/{name}", "", "a b", "\udcff"]

    def state(*launchers):
        printed = subprocess.check_output([*(["bin/plain", "odd"] if is_odd else []), *launchers, *command], env={})
        return printed.splitlines()

    stock, under = state(), state("out/run")
    assert (b"SigPnd:\t0000000000000200" in stock) == is_odd
    assert under[: len(stock)] == stock
    assert [entry.partition(b"=")[0] + b"=" in DOCUMENTED for entry in under[len(stock) :]] == [True] * 3


def test_a_command_may_look_like_a_variable_or_an_option():
    for name in ("a=b", "-x"):
        Path(name).symlink_to("bin/copied")
        assert f"\n{name}\nword\n" in run("out/run", "--", name, "word", env={"PATH": "", "a.b": ""})[1]


def test_a_command_is_found_as_execvp_finds_it():
    Path("folder/x").mkdir(parents=True)
    executable("unusable/x", b"")
    Path("unusable/x").chmod(0o644)
    executable("orphan/x", b"#!/absent\n")
    executable("good/x", b'echo "$0" "$1"\n')
    executable("foreign/x", b"\x7fELF\necho read by a shell\n")
    for path, expected in {
        "absent:/dev/null:folder:unusable:orphan:good": (0, "good/x a b\n", ""),
        "unusable:absent": (126, "", "zeroize-rewrite: x: permission denied\n"),
        "foreign": (126, "", "zeroize-rewrite: x: not a program for this machine\n"),
        "absent": (127, "", "zeroize-rewrite: x: not found\n"),
    }.items():
        assert run("out/run", "x", "a b", env={"PATH": path}) == expected
    assert run("out/run", "true", env={})[0] == 0
    assert run("out/run", "\x1b[2J\n") == (127, "", "zeroize-rewrite: ?[2J?: not found\n")


def test_usage():
    assert [run("out/run", word)[0] for word in ("-h", "--help", "--check", "", "--", "-x")] == [0] * 3 + [125] * 3
    assert run("out/run", "-h")[1].startswith("usage: out/run COMMAND...")
    with open("/dev/full", "w") as full:
        assert subprocess.run(["out/run", "--systemd"], stdout=full).returncode == 125


def test_the_folder_does_not_depend_on_argv0():
    assert run("another/name", "printenv", "LD_AUDIT", executable="out/run")[1].startswith(f"{Path.cwd()}/out/")


def test_a_damaged_folder_is_named():
    copy = next(path for path in Path("out/copies").rglob("copied") if not path.is_symlink())
    copy.write_bytes(copy.read_bytes()[:5000])
    copy.chmod(0o644)
    code, printed, message = run("out/run", "bin/copied")
    assert (code, printed, "cannot be executed: permission denied" in message) == (126, "", True)
    shutil.rmtree("out/loader/x86_64")
    code, printed, message = run("out/run", "echo", "ran")
    assert (code, printed, "cannot be read; run `zeroize-rewrite app` again" in message) == (125, "", True)


def test_strip_leaves_the_launcher_whole():
    need("strip")
    run("strip", "out/run")
    assert run("out/run", "--check") == (0, "", "")


@pytest.mark.parametrize("name", ["plain", "a %n \"$b' \\ é"])
def test_a_default_is_data_and_systemd_gets_the_same(name):
    need("systemd-analyze")
    folder, value = Path("out").rename(name).absolute(), "$(touch x) %n \"a' \\ \1\n."
    launch = Launch(defaults={"ODD": value})
    (folder / "run").write_bytes(with_settings("launcher", folder_settings([], launch, {})))
    assert run(folder / "run", "printenv", "ODD")[1] == f"{value}\n"
    assert run(folder / "run", "printenv", "ODD", env={"ODD": ""})[1] == "\n"
    unit = subprocess.check_output([folder / "run", "--systemd"])
    assert unit == systemd_settings(folder, [], launch)
    Path("a.service").write_bytes(unit + b"ExecStart=/bin/true\n")
    code, dump, _ = run("systemd-analyze", "verify", "./a.service", env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"})
    assert (code, f"Environment: ODD={value}\n" in dump, "--check" in dump) == (0, True, True)


def test_a_checkout_that_is_not_built_says_how(monkeypatch, capsys):
    monkeypatch.setattr(build, "binary_path", lambda name: Path("absent"))
    assert main(["app", "bin/copied", "-o", "new"]) == 2
    assert "runtime/build.py" in capsys.readouterr().err
    assert not Path("new").exists()


def test_gdb_unwinds_through_the_preloaded_library():
    need("gdb")
    source = """#include <pthread.h>
        void *work(void *none) { __builtin_trap(); }
        int main(void) { pthread_t thread; pthread_create(&thread, 0, work, 0); pthread_join(thread, 0); }"""
    tool("gcc", "-xc", "-", "-o", "traps", input=source)
    commands = ("-ex", "set exec-wrapper out/run", "-ex", "run", "-ex", "backtrace")
    frames = [line for line in tool("gdb", "-q", "-batch", *commands, "./traps").splitlines() if line.startswith("#")]
    assert len(frames) == 4 and "zeroize-wipe.so" in frames[1]
