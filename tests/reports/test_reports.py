"""The JSON and its schema, and the page as headless Chromium shows it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import msgspec
import pytest
from support.browser import browse
from support.building import ROOT, compile_library, sample_file, tool
from support.hostile_names import HOSTILE, OBEYED, SHOWN
from zeroize_rewrite._cli import main
from zeroize_rewrite._reports.documents import render
from zeroize_rewrite._reports.model import Change, PointerImport, Remark, Report, WipedAllocator


def command(*words, code, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "zeroize_rewrite", *words], capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Every output for a library in which `secret_index` has a hostile name, by the name of its file or command."""
    folder = tmp_path_factory.mktemp("hostile")
    (folder / "main.c").write_text("int secret_index(); char b[32]; int main(void) { secret_index(b, b, b); }")
    for source in (sample_file("timing.c"), folder / "main.c"):
        tool("gcc", "-O2", "-fPIC", f"-I{ROOT}/samples", "-c", source, cwd=folder)
        placeholder = "x" * len(HOSTILE.encode())
        tool("objcopy", f"--redefine-sym=secret_index={placeholder}", f"{source.stem}.o", cwd=folder)
        made = folder / f"{source.stem}.o"
        made.write_bytes(made.read_bytes().replace(placeholder.encode(), HOSTILE.encode()))
    stock, hardened = compile_library(folder / "timing.o", folder / "libtiming.so"), folder / "out" / "libtiming.so"
    tool("gcc", "main.o", stock, "-o", "main", cwd=folder)
    reports = {kind: [f"--report={folder}/{kind}.{end}" for end in ("json", "html")] for kind in ("rewrite", "audit")}
    outputs = {
        "rewrite": command(stock, "-o", hardened, *reports["rewrite"], code=0),
        "audit": command("audit", stock, *reports["audit"], "--", folder / "main", code=1, LD_LIBRARY_PATH=str(folder)),
        "verify": command("verify", stock, hardened, "--constant-time", "-v", code=1),
        "explain": command("explain", stock, HOSTILE, "--graph", folder / "graph.svg", code=0),
    }
    outputs["graph"] = ElementTree.parse(folder / "graph.svg").findtext("{*}g/{*}title")
    return outputs | {path.name: path.read_bytes() for kind in reports for path in folder.glob(f"{kind}.*")}


def test_the_published_schemas_are_current():
    script = "from tools.schemas import schemas; assert all(p.read_text() == text for p, text in schemas().items())"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0, "run python -m tools.schemas"


@pytest.mark.parametrize("kind", ["rewrite", "audit"])
def test_a_real_report_fits_its_schema_and_is_the_data_of_its_page(hostile, kind):
    schema, report = (
        json.loads((ROOT / "docs/schema" / f"{kind}.json").read_text()),
        json.loads(hostile[f"{kind}.json"]),
    )
    jsonschema.validate(report, schema)
    assert json.loads(re.search(rb'id="report">(.*?)</script>', hostile[f"{kind}.html"])[1]) == report
    assert HOSTILE in [entry["name"] for entry in report["entries"]]
    assert not OBEYED.search(hostile[f"{kind}.json"].decode())
    report["entries"][0]["address"] = "0x10"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report, schema)


@pytest.mark.parametrize("name", ["rewrite", "audit", "verify", "explain", "graph"])
def test_a_hostile_name_is_plain_text_in_the_terminal(hostile, name):
    assert SHOWN in hostile[name]
    assert not OBEYED.search(hostile[name])


@pytest.mark.parametrize(("kind", "scheme"), [("rewrite", "light"), ("audit", "dark")])
def test_a_hostile_name_is_plain_text_on_the_page(hostile, tmp_path, kind, scheme):
    steps = """
        type("entries", "onerror"); one("#entries tbody button").click();
        seen.names = cells("entries", 1); seen.heading = one("#detail h3").textContent;
        seen.text = one("main").textContent; seen.foreign = all("img, [src], [href], main script").length;
        seen.residue = all("#detail svg rect.residue").length;
        seen.background = page.defaultView.getComputedStyle(page.body).backgroundColor;"""
    flags = [f"--blink-settings=preferredColorScheme={int(scheme == 'light')}"]
    seen = browse(tmp_path, hostile[f"{kind}.html"], steps, *flags)
    assert seen["names"] == [seen["heading"]] == [SHOWN]
    assert not seen["foreign"] and not OBEYED.search(seen["text"])
    assert seen["residue"]
    assert seen["background"] == {"light": "rgb(255, 255, 255)", "dark": "rgb(20, 23, 28)"}[scheme]
    report = json.loads(hostile[f"{kind}.json"])
    files = [report[key] for key in ("input", "output", "library") if key in report]
    for text in [*(file["sha256"] for file in files), *report.get("assumptions", ()), *report["notes"]]:
        assert text in seen["text"]


def test_an_allocators_gap_is_on_the_page_and_open_in_the_pack(workshop, harden, tmp_path):
    pool = WipedAllocator("the pool", ["pool_put"], ["pool_drop holds an inlined copy"])
    report = msgspec.structs.replace(harden(workshop.library("timing")).report, allocators=[pool])
    gap = "An allocator is not wholly wiped: in the pool, pool_drop holds an inlined copy."
    steps = 'seen.warnings = all("#coverage .warning").map((each) => each.textContent);'
    assert browse(tmp_path, render(report, Path("report.html")), steps)["warnings"] == [gap]
    (tmp_path / "report.json").write_bytes(report.to_json())
    assert main(["evidence", f"{tmp_path}/report.json", "-o", f"{tmp_path}/pack.json"]) == 1
    pack = json.loads((tmp_path / "pack.json").read_text())["predicate"]
    assert gap in [each["text"] for each in pack["open_points"]]


def test_a_large_report_is_searched_sorted_and_paged(workshop, harden, tmp_path):
    report = harden(workshop.library("timing")).report
    entries = [
        msgspec.structs.replace(
            report.entry("constant"),
            name=f"f{n}",
            bound=None if n == 5 else n * 7919 % 9000,
            grade="waived" if n % 1000 == 1 else "bounded",
        )
        for n in range(9000)
    ]
    changes = [Change(0x100000 + 16 * n, 4, "call") for n in range(40000)]
    steps = """
        seen.first = [status("entries"), status("changes"), all("tbody tr").length < 100];
        sort("entries", "Bound"); seen.down = cells("entries", 4).slice(0, 2);
        one("#entries .next").click(); seen.next = cells("entries", 4)[0];
        sort("entries", "Bound"); seen.up = cells("entries", 4).slice(0, 3);
        type("entries", "F8999"); seen.found = cells("entries", 1);
        type("entries", "nothing such"); seen.none = status("entries");
        type("entries", ""); one("[data-class=waived]").click(); seen.waived = cells("entries", 3);
        type("changes", "0x19c3f0"); seen.change = cells("changes", 2);"""
    page = render(msgspec.structs.replace(report, entries=entries, changes=changes), Path("r.HTML"))
    assert browse(tmp_path, page, steps) == {
        "first": ["1\u201325 of 9,000", "1\u201325 of 40,000", True],
        "down": ["8,999", "8,998"],
        "next": "8,974",
        "up": ["0", "1", "2"],
        "found": ["f8999"],
        "none": "No match",
        "waived": ["waived"] * 9,
        "change": ["0x19c3f4"],
    }


def test_the_page_shows_the_cross_check_and_what_an_entry_point_rests_on(workshop, harden, tmp_path):
    report, replace = harden(workshop.library("timing")).report, msgspec.structs.replace
    facts = {"rests_on": "only memset", "hands_over": "a jump at 0x20", "extra_stack": 4321, "second_bound": 1234}
    report = replace(
        report,
        entries=[replace(report.entry("secret_index"), unfollowed="a pointer at 0x10", **facts)],
        settings=replace(report.settings, extra_stack=8192),
        pointer_imports=[PointerImport("far_away", "libfar.so", 5000, 4096)],
        cross_check=replace(report.cross_check, adopted=[Remark(0x30, HOSTILE, "a call to f")], unfollowed=[]),
    )
    steps = """
        const pair = (term) => [term.textContent, term.nextSibling.textContent];
        const pairs = (id) => Object.fromEntries(all(`#${id} dt`).map(pair));
        seen.detail = pairs("detail"); seen.limit = pairs("settings")["extra stack"];
        seen.rows = all("#pointer-imports td, #cross-check td").map((cell) => cell.textContent);"""
    seen = browse(tmp_path, render(report, Path("r.html")), steps)
    assert seen["detail"]["Rests on"] == "only memset"
    assert seen["detail"]["Hands over"].startswith("a jump at 0x20. The stack is wiped before that jump")
    assert seen["detail"]["Extra stack"] == "at most 4,321 bytes more than the stock call"
    assert seen["detail"]["Second bound"] == "1,234 bytes by angr's graph, which leaves out a pointer at 0x10"
    assert seen["limit"] == "at most 8,192 bytes"
    assert seen["rows"] == ["far_away", "libfar.so", "5,000", "4,096", "adopted", "0x30", SHOWN, "a call to f"]


def test_a_report_from_before_the_cross_check_is_still_read(workshop, harden):
    old = json.loads(harden(workshop.library("timing")).report.to_json())
    del old["cross_check"], old["pointer_imports"], old["settings"]["cross_check"]
    for entry in old["entries"]:
        del entry["rests_on"], entry["second_bound"], entry["unfollowed"]
    for allowance in old["allowances"]:
        del allowance["kind"]
    jsonschema.validate(old, json.loads((ROOT / "docs/schema/rewrite.json").read_text()))
    assert msgspec.convert(old, Report).cross_check is None


def test_another_suffix_is_refused_before_the_work(workshop, tmp_path, capsys):
    assert main([str(workshop.library("timing")), "-o", f"{tmp_path}/", "--report", str(tmp_path / "r.txt")]) == 2
    assert "must end in .json or .html" in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]
