"""The search command: its summary, exit codes, messages and reports."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import jsonschema
import psutil
import pytest
from support.browser import browse
from support.building import ROOT
from support.hostile_names import OBEYED
from support.keeping import KEY, build_keeper
from zeroize_rewrite._cli import main

COMMAND = [sys.executable, "-m", "zeroize_rewrite", "search"]
HOSTILE, SHOWN = "<img src=x onerror=alert(1)>\x1b[31m\udcff", r"<img src=x onerror=alert(1)>\x1b[31m\xff"
SECRET = f"--secret={KEY.hex()}"


def run(*words):
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, [line for line in done.stdout.splitlines() if line != "ready"]


@pytest.fixture(scope="module")
def reports(workshop, tmp_path_factory):
    """Many finds, in a program whose name is hostile and also spells the secret."""
    folder, (keeper, key) = tmp_path_factory.mktemp("reports"), build_keeper(workshop)
    program = shutil.copy(keeper, folder / f"{HOSTILE}{KEY.hex()}")
    script = 'for each in stdio dead_stack global live_heap shared general_register; do "$0" "$1" $each exit; done'
    outputs = [f"--report={folder}/search.{ending}" for ending in ("json", "html")]
    code, lines = run(SECRET, "--secret=0123abcd4567ef89", *outputs, "--", "sh", "-c", script, program, key)
    assert code == 1
    return {"summary": lines} | {path.suffix: path.read_bytes() for path in folder.glob("search.*")}


def test_the_summary_leads_with_the_verdict_and_names_the_culprit(workshop):
    keeper, key = build_keeper(workshop)
    code, lines = run("--secret-file", key, "--", keeper, key, "stdio", "exit")
    assert code == 1
    assert lines[:3] == [
        "found: the secret is still in keeper, at 1 place",
        "  in freed heap",
        f"    {key}: whole, as given",
    ]
    assert lines[4] == "    freed by fclose < main" and "zeroize-rewrite app" in lines[5]


def test_a_long_result_fits_one_screen_as_plain_text(reports):
    text = "\n".join(reports["summary"])
    assert reports["summary"][0].startswith("found: 1 of 2 secrets") and len(reports["summary"]) <= 24
    assert SHOWN in text and not OBEYED.search(text)


def test_the_report_fits_its_schema_and_holds_no_secret(reports):
    report = json.loads(reports[".json"])
    jsonschema.validate(report, json.loads((ROOT / "docs/schema/search.json").read_text()))
    assert (report["format"], report["version"]) == ("zeroize-rewrite/search", 1)
    assert json.loads(re.search(rb'id="report">(.*?)</script>', reports[".html"])[1]) == report
    everything = reports[".html"] + "".join(reports["summary"]).encode()
    assert (
        KEY[:8].hex().encode() not in everything and str(int.from_bytes(KEY[8:16], "little")).encode() not in everything
    )


def test_the_page_filters_finds_and_shows_their_origin(reports, tmp_path):
    steps = """
        seen.verdict = one("#coverage p").textContent;
        seen.cards = all(".cards button").map((card) => card.dataset.class);
        one("[data-class=register]").click(); seen.registers = cells("finds", 6);
        one("[data-class=register]").click(); type("finds", "fclose"); seen.places = cells("finds", 2);
        one("#finds tbody button").click(); seen.detail = one("#detail").textContent;
        seen.counts = cells("secrets", 3); seen.text = one("main").textContent;
        seen.foreign = all("img, [src], [href], main script").length;"""
    seen = browse(tmp_path, reports[".html"], steps)
    assert seen["verdict"].startswith("found: 1 of 2 secrets")
    assert {"freed heap", "dead stack", "file data", "live heap", "shared memory", "register"} <= set(seen["cards"])
    assert "r14" in seen["registers"] and seen["places"] == ["freed heap"] and seen["counts"][1] == "0"
    assert re.search("zeroize-rewrite app.*Allocated by.*Freed by.*fclose libc", seen["detail"])
    assert SHOWN in seen["text"] and not OBEYED.search(seen["text"]) and not seen["foreign"]


def test_a_failed_command_is_incomplete_on_the_page_too(tmp_path):
    code, lines = run(SECRET, f"--report={tmp_path}/r.html", "--", "false")
    assert code == 2 and lines[0].startswith("incomplete: nothing was found, but false exited with status 1")
    seen = browse(tmp_path, (tmp_path / "r.html").read_bytes(), 'seen.text = one("#coverage").textContent;')
    assert "incomplete" in seen["text"] and "status 1" in seen["text"]


def test_a_command_cannot_pick_the_secret_up_from_the_search():
    code, lines = run(
        "--secret", KEY.hex(), SECRET, "--", "sh", "-c", "cat /proc/$PPID/cmdline /proc/self/environ; echo"
    )
    assert code == 0 and "--secret=" + "*" * 64 in lines[0]
    assert any(line.startswith("nothing found: no piece of the secret") for line in lines)


def test_an_interrupt_leaves_no_process_behind(workshop):
    command = [*COMMAND, SECRET, "--", *build_keeper(workshop), "global"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        (child,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and not child.is_running()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([SECRET], "say what to search"),
        ([SECRET, "--pid=1", "--core=text"], "say what to search"),
        (["--", "true"], "say what to look for"),
        ([SECRET, "--core=text", "--after=1"], "goes with a command"),
        ([SECRET, "--after=nan", "--", "true"], "number of seconds"),
        ([SECRET, "--pid=-1"], "not a process id"),
        ([SECRET, "--pid=4194304"], "no such process"),
        ([SECRET, "--pid=SELF"], "cannot search itself"),
        ([SECRET, "--core=text"], "not a core file"),
        ([SECRET, "--core=packed"], "compressed"),
        ([SECRET, f"--core={sys.executable}"], "not the core file of an x86-64 process"),
        ([SECRET, "--core=."], "regular file"),
        ([SECRET, "--core=missing"], "cannot read it"),
        ([SECRET, "--", "no-such-program"], "no such program"),
        ([SECRET, "--", "./text"], "Exec format error"),
        ([SECRET, "--report=r.txt", "--", "true"], "must end in"),
        ([SECRET + "z", "--", "true"], "hexadecimal"),
        (["--secret", "c0ffee01", KEY.hex(), "--", "true"], "in quotes"),
        ([f"--secrte={KEY.hex()}", "--", "true"], "not understood"),
        ([SECRET, "--pid", KEY.hex()], "invalid int"),
        (["--key", KEY.hex(), "--", "true"], "cannot read it"),
        (["--secret=c0ffee", "--", "true"], "from 4 to"),
        (["--secret=" + "00" * 32, "--", "true"], "wiped"),
        (["--secret-file=/dev/zero", "--", "true"], "limit"),
        (["--key=text", "--", "true"], "no private key"),
        (["--keylog=text", "--core=text"], "no TLS secret"),
        (["--keylog=missing", "--", "true"], "no such file"),
    ],
)
def test_bad_input_gets_one_line_that_quotes_no_secret(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("some text\n")
    (tmp_path / "text").chmod(0o755)
    (tmp_path / "packed").write_bytes(b"\x28\xb5\x2f\xfd")
    assert main(["search", *(word.replace("SELF", str(os.getpid())) for word in words)]) == 2
    error = capsys.readouterr().err
    assert message in error.splitlines()[-1] and KEY[:4].hex() not in error
