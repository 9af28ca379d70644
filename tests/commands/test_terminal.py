"""The command as a process: its streams, its progress bar and Ctrl-C."""

import os
import pty
import re
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

LAUNCH = "import sys, zeroize_launcher; sys.exit(zeroize_launcher.main())"
INTERRUPTED = (130, "zeroize-rewrite: interrupted\n")


def shell(line, library, folder):
    """`zr` in the line is the command."""
    script = f'zr() {{ "$PYTHON" -c "{LAUNCH}" "$@"; }}; {line}'
    environment = os.environ | {"PYTHON": sys.executable, "LIB": str(library)}
    return subprocess.run(["bash", "-c", script], env=environment, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('zr "$LIB" >/dev/full', "cannot write to standard output: No space left on device"),
        ("zr --help >/dev/full", "cannot write to standard output: No space left on device"),
        ('zr "$LIB" 2>/dev/full', "cannot write to standard error: No space left on device"),
        ('zr "$LIB" >&-', "standard output is closed"),
        ('mkdir gone; cd gone; rmdir ../gone; zr "$LIB"', "the current folder has been deleted"),
        ('zr "$LIB" >/dev/full 2>&1', ""),
    ],
)
def test_a_broken_stream_or_folder_is_exit_2(workshop, tmp_path, line, message):
    done = shell(line, workshop.library("timing"), tmp_path)
    assert done.returncode == 2
    assert message in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_a_closed_standard_error_and_an_ascii_locale_do_no_harm(workshop, tmp_path):
    done = shell('PYTHONIOENCODING=ascii zr "$LIB" -o é/ 2>&-', workshop.library("timing"), tmp_path)
    assert (done.returncode, done.stdout.split()[0]) == (0, "Hardened")
    assert r"wrote \xe9/libtiming.so" in done.stdout


def test_standard_error_holds_only_the_stages(tmp_path):
    """A native binding complains there of objects that outlive the interpreter."""
    build = 'echo "int next(int x) { return x + 1; }" | gcc -O2 -shared -fPIC -nostdlib -x c - -o "$LIB"'
    line = f'{build} && zr "$LIB" -o libcopy.so && zr verify "$LIB" libcopy.so'
    done = shell(line, tmp_path / "libnext.so", tmp_path)
    assert done.returncode == 0
    assert all(re.match(r"[a-z-]+ing ", line) for line in done.stderr.splitlines()), done.stderr


def test_a_closed_pipe_is_no_fault():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", LAUNCH, "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def command_doing(work, before=""):
    """Runs the command with `work` in place of the demo. `ctrl_c()` signals its process group, as a terminal does."""
    code = f"""
import ctypes, os, signal, sys, time
def ctrl_c(*unused):
    os.killpg(0, signal.SIGINT)
    time.sleep(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
{before or "from zeroize_rewrite._commands.audit import demo_cli as demo"}
def run(arguments):
{textwrap.indent(textwrap.dedent(work), "    ")}
{"" if before else "demo.run = run"}
{LAUNCH}
"""
    done = subprocess.run(
        [sys.executable, "-c", code, "demo"], capture_output=True, text=True, start_new_session=True, timeout=60
    )
    return done.returncode, done.stderr + done.stdout


def test_ctrl_c_during_the_first_imports():
    hook = "sys.addaudithook(lambda event, what: event == 'import' and what[0] == 'msgspec' and ctrl_c())"
    assert command_doing("pass", before=hook) == INTERRUPTED


@pytest.mark.parametrize(
    "work",
    [
        pytest.param("ctrl_c()", id="plain"),
        pytest.param("ctypes.CFUNCTYPE(None)(ctrl_c)(); time.sleep(30); print('went on')", id="in a callback from C"),
        pytest.param(
            """
            def in_enum(frame, *unused):
                if frame.f_code.co_name == "_create_" and "lief" in sys.modules:
                    sys.setprofile(None)
                    ctrl_c()
            sys.setprofile(in_enum)
            import lief
            time.sleep(30)
            """,
            id="while a C++ extension sets itself up",
        ),
        pytest.param("try: ctrl_c()\nexcept BaseException: raise ImportError('numpy')", id="turned into an error"),
        pytest.param(
            """
            from concurrent.futures import ProcessPoolExecutor
            from multiprocessing import get_context
            with ProcessPoolExecutor(3, get_context("fork")) as pool:
                pool.submit(time.sleep, 300), pool.submit(ctrl_c).result()
            """,
            id="with busy and idle workers",
        ),
        pytest.param(
            """
            from concurrent.futures import ProcessPoolExecutor
            from multiprocessing import get_context
            with ProcessPoolExecutor(2, get_context("fork")) as pool:
                pool.submit(time.sleep, 300), pool.submit(os.kill, os.getpid(), signal.SIGINT), time.sleep(30)
            """,
            id="sent to the parent alone",
        ),
    ],
)
def test_ctrl_c_ends_with_a_message(work):
    assert command_doing(work) == INTERRUPTED


def test_ctrl_c_lets_the_clean_up_run(tmp_path):
    work = f"import tempfile\nwith tempfile.TemporaryDirectory(dir={str(tmp_path)!r}): ctrl_c()"
    assert (command_doing(work), os.listdir(tmp_path)) == (INTERRUPTED, [])


def test_a_fault_of_the_tool_is_not_exit_1():
    code, printed = command_doing("raise KeyError('odd')")
    assert code == 70 and "KeyError: 'odd'" in printed
    assert command_doing("raise MemoryError") == (2, "zeroize-rewrite: out of memory\n")


STAGES = """
import os, sys, threading, time
from zeroize_rewrite._console.terminal import progress_display
with progress_display({}) as progress:
    progress.begin("reading [bold]lib\\x1b[2J.so")
    time.sleep(1.6)
    os.write(2, b"<own output>")
    progress.begin("counting")
    for done in range(1, 5):
        time.sleep(0.15)
        progress.advance(done, 5)
    assert threading.active_count() == 1
"""
FIRST_STAGE = r"reading [bold]lib\x1b[2J.so"


def on_a_terminal(code):
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "LANG": "C.UTF-8"}
    with subprocess.Popen([sys.executable, "-c", code], stderr=theirs, env=environment) as process:
        os.close(theirs)
        drawn = b""
        with suppress(OSError):  # which is how a terminal says that the other side has gone
            while piece := os.read(ours, 4096):
                drawn += piece
    os.close(ours)
    assert process.returncode == 0, drawn
    return drawn.decode()


def test_a_terminal_gets_a_clock_and_then_a_bar_with_an_estimate():
    first, second = on_a_terminal(STAGES.format("")).split("<own output>")
    assert first.startswith(FIRST_STAGE) and re.search("0:00:0[1-9]", first)
    assert re.search(r"80%.*about 0:00:\d\d left", second)
    assert second.endswith("\x1b[2K")  # the bar is erased


def test_nothing_is_drawn_while_the_users_program_may_write():
    first, second = on_a_terminal(STAGES.format("runs_a_program=True")).split("<own output>")
    assert first == f"{FIRST_STAGE}\r\n" and "80%" in second


def test_redirected_it_is_one_plain_line_a_stage():
    code = STAGES.format("").replace("1.6", "0")
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env={"FORCE_COLOR": "1"})
    assert (done.stdout, done.stderr) == ("", f"{FIRST_STAGE}\n<own output>counting\n")
