"""An evidence pack says what its reports show and no more, on the screen, on paper and as a statement."""

import hashlib
import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import jsonschema
import pytest
from support.browser import browse, chromium
from support.building import ROOT, need, tool
from support.installed import INSTALLED
from zeroize_rewrite._cli import main
from zeroize_rewrite._reports.circumstances import installed_package

SCHEMAS = ROOT / "docs/schema"
KEY = hashlib.sha256(b"a key for the evidence pack").digest()
HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[31m\u202e&amp;"
SHOWN = r"</script><img src=x onerror=alert(1)>\x1b[31m\u202e&amp;"
ALL = ("before.json", "after.json", "rewrite.json", "verify.json", "audit-stock.json", "audit.json")
LIBRARY = """
int mix(const unsigned char *key) {
    volatile unsigned char copy[1024];
    for (int n = 0; n < 32; n++) copy[n] = key[n];
    return copy[3] & 1;
}
"""
PROGRAM = """
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
int mix(const unsigned char *);
static unsigned char key[32];
int main(int count, char **words) {
    read(open("key.bin", O_RDONLY), key, sizeof key);
    mix(key);
    if (count == 1) explicit_bzero(key, sizeof key);
    _exit(0);
}
"""


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Real reports on a program whose library leaves its key on the stack."""
    folder = tmp_path_factory.mktemp("evidence")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, content in {"mix.c": LIBRARY.encode(), "signer.c": PROGRAM.encode(), "key.bin": KEY}.items():
            Path(name).write_bytes(content)
        tool("gcc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libmix.so.1", "mix.c", "-o", "libmix.so.1")
        tool("gcc", "-O1", "-w", "signer.c", "libmix.so.1", "-Wl,-z,now", "-o", "signer")
        assert main(["./libmix.so.1", "--returns=scalar", "--report=rewrite.json", "--report=rewrite.html"]) == 0
        copy = "hardened/libmix.so.1"
        assert main(["verify", "./libmix.so.1", copy, "--report=verify.json", "--report=verify.html"]) == 0
        for name, library, code in (("audit-stock", "./libmix.so.1", 1), ("audit", copy, 0)):
            assert main(["audit", library, "--returns=scalar", f"--report={name}.json", "--", "./signer"]) == code
        for name, path, more, code in (
            ("before", ".", [], 1),
            ("after", "hardened", [], 0),
            ("kept", "hardened", ["keep"], 1),
        ):
            command = ["env", f"LD_LIBRARY_PATH={path}", "./signer", *more]
            assert main(["search", "--secret-file=key.bin", f"--report={name}.json", "--", *command]) == code
    return folder


@pytest.fixture(autouse=True)
def here(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "here"))


def read(name):
    return json.loads(Path(name).read_text())


def edit(name, change):
    document = read(name)
    change(document)
    Path(name).write_text(json.dumps(document))


def pack(*words, code):
    assert main(["evidence", *words, "-o", "pack.html", "-o", "pack.json"]) == code
    return read("pack.json")["predicate"]


def said(document, heading):
    return " ".join(claim["text"] for claim in document[heading])


def refusal(capfd, *words):
    capfd.readouterr()
    assert main(["evidence", *words, "-o", "pack.html"]) == 2
    assert not Path("pack.html").exists()
    (line,) = capfd.readouterr().err.splitlines()
    return line


def library_in(search):
    return next(file for file in search["files"] if "libmix" in file["path"])


def test_a_whole_pack_and_its_statement(capfd):
    document = pack(*reversed(ALL), code=0)
    assert re.search(r"(?m)^gone: .*\nlimits: .*only `app` wipes", capfd.readouterr().out)
    statement = read("pack.json")
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["subject"] == [{"name": "libmix.so.1", "digest": {"sha256": sha256("hardened/libmix.so.1")}}]
    assert (
        json.loads(re.search(r'id="statement">(.*?)</script>', Path("pack.html").read_text(), re.DOTALL)[1])
        == statement
    )
    jsonschema.validate(document, read(SCHEMAS / "evidence.json"))
    assert (document["outcome"], document["title"], document["open_points"]) == ("gone", "signer", [])
    (row,) = document["secrets"]
    assert (row["name"], row["before"]["copies"][0]["place"], row["after"]["found"]) == ("key.bin", "dead stack", 0)
    assert [(run["side"], run["hardened_files"]) for run in document["searches"]] == [
        ("before", []),
        ("after", ["libmix.so.1"]),
    ]
    (file,) = document["files"]
    assert (file["stock"]["sha256"], file["reports"], file["options"]) == (
        sha256("libmix.so.1"),
        [1, 2, 3, 4, 5, 6],
        [],
    )
    assert {report["file"]["sha256"] for report in document["reports"]} == set(map(sha256, ALL))
    assert "trampolines (1)" in said(document, "proved")
    assert "1 call to 1 of 1 entry point ran natively. 1 left" in said(document, "measured")
    for name in ("pack.json", "pack.html"):
        assert KEY.hex() not in Path(name).read_text().lower()


def test_the_report_of_verify(tmp_path):
    report = read("verify.json")
    jsonschema.validate(report, read(SCHEMAS / "verify.json"))
    assert (report["format"], report["version"]) == ("zeroize-rewrite/verify", 1)
    assert [report[key]["sha256"] for key in ("stock", "hardened")] == [
        sha256("libmix.so.1"),
        sha256("hardened/libmix.so.1"),
    ]
    assert report["circumstances"]["processor"] in Path("/proc/cpuinfo").read_text()
    seen = browse(
        tmp_path,
        Path("verify.html").read_bytes(),
        'seen.text = one("main").textContent; seen.names = cells("bodies", 1)',
    )
    assert seen["names"] == ["mix"] and "trampolines (1)" in seen["text"] and sha256("libmix.so.1") in seen["text"]


def test_verify_writes_no_report_when_it_fails():
    data = bytearray(Path("hardened/libmix.so.1").read_bytes())
    data[0x1000] ^= 1
    Path("hardened/libmix.so.1").write_bytes(data)
    assert main(["verify", "./libmix.so.1", "hardened/libmix.so.1", "--report=failed.json"]) == 3
    assert not Path("failed.json").exists()


def test_what_is_left_is_the_headline():
    document = pack("before.json", "after.json", "kept.json", "rewrite.json", code=1)
    assert (document["outcome"], document["secrets"][0]["after"]["copies"][0]["place"]) == ("left", "file data")
    assert "1 of 2 can still be found" in document["headline"]


def find_nothing(search):
    search.update(finds=[], verdict="nothing found")
    search["secrets"][0]["finds"] = 0


@pytest.mark.parametrize(
    ("name", "change", "text"),
    [
        ("before.json", find_nothing, "found none before it either"),
        ("after.json", lambda s: s["secrets"][0].update(name="other.bin"), "did not look for key.bin"),
        ("after.json", lambda s: s["processes"][0].update(program="/bin/other"), "did not search signer"),
        ("after.json", lambda s: s["unsearched"].append({"pid": 1, "reason": "a device"}), "not complete"),
        ("after.json", lambda s: s.update(exit_status=1), "not complete"),
    ],
)
def test_an_empty_search_that_shows_nothing(name, change, text):
    edit(name, change)
    document = pack(*ALL, code=1)
    assert document["outcome"] == "not shown" and text in document["headline"]


@pytest.mark.parametrize(
    ("left_out", "text"),
    [(ALL[:1], "no search from before"), (ALL[1:2], "No search was made after"), (ALL[:2], "No search is")],
)
def test_a_missing_search(left_out, text):
    document = pack(*(name for name in ALL if name not in left_out), code=1)
    assert document["outcome"] == "not shown" and text in document["headline"]


def test_a_hardened_program_is_known_under_another_name():
    command = ["gcc", "-O1", "-w", "signer.c", "mix.c", "-Wl,-z,now", "-o", "whole"]
    tool(*command)
    assert main(["./whole", "--entry=mix", "-o", "whole.new", "--report=whole.json"]) == 0
    for name, code in (("whole", 1), ("whole.new", 0)):
        assert main(["search", "--secret-file=key.bin", f"--report=of-{name}.json", "--", f"./{name}"]) == code
    document = pack("whole.json", "of-whole.json", "of-whole.new.json", code=0)
    assert document["title"] == "whole" and "functions are hardened" in said(document, "limits")


def test_nothing_is_proved_without_verify():
    document = pack(*ALL[:3], code=0)
    assert document["proved"] == [] and "nothing is proved" in said(document, "limits")


def test_searches_alone_are_told_apart_but_tied_to_nothing():
    document = pack("after.json", "before.json", code=1)
    assert document["outcome"] == "gone" and "no hashes could be compared" in said(document, "open_points")
    assert [subject["name"] for subject in read("pack.json")["subject"]] == ["after.json", "before.json"]


def leave_residue(audit):
    audit.update(verdict="residue")
    audit["entries"][0].update(dirty_calls=1, verdict="residue")


@pytest.mark.parametrize(
    ("name", "change", "text"),
    [
        ("audit.json", leave_residue, "found residue after mix"),
        ("audit.json", lambda a: a["entries"][0].update(unlisted=True), "a way that hardening does not cover: mix"),
        ("audit.json", lambda a: a.update(guarded=False, verdict="incomplete"), "watched only"),
        ("rewrite.json", lambda r: r["entries"][0].update(grade="uncovered"), "could not be hardened"),
        ("rewrite.json", lambda r: r.update(weakened=["no flags"]), "weakened: no flags"),
        ("rewrite.json", lambda r: r.update(dependencies={"/lib/libc.so.6": "0" * 64}), "another libc.so.6"),
        ("after.json", lambda s: s["files"].append(library_in(read("before.json"))), "still loaded the stock file"),
        ("before.json", lambda s: s["processes"][0].update(moment="running"), "only at its exit"),
    ],
)
def test_open_points(name, change, text):
    edit(name, change)
    document = pack(*ALL, code=1)
    assert document["outcome"] == "gone" and text in said(document, "open_points")
    assert 'class="outcome doubtful"' in Path("pack.html").read_text()


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("verify.json", lambda report: report["stock"]),
        ("verify.json", lambda report: report["hardened"]),
        ("audit.json", lambda report: report["library"]),
        ("audit-stock.json", lambda report: report["library"]),
        ("before.json", library_in),
        ("after.json", library_in),
    ],
)
def test_each_hash_is_compared(capfd, name, file):
    edit(name, lambda report: file(report).update(sha256="ab" * 32))
    line = refusal(capfd, *ALL)
    assert f"{name}: the hashes do not agree" in line and "abababababab" in line


def test_a_search_of_another_rewrite_is_refused(capfd):
    assert main(["./libmix.so.1", "--signals=ignore", "--report=second.json"]) == 0
    assert "after.json: the hashes do not agree" in refusal(capfd, "second.json", "before.json", "after.json")


def test_reports_from_before_the_hashes_still_open(capfd):
    for name in ("before.json", "after.json"):
        edit(name, lambda search: (search.pop("files"), search.pop("circumstances")))
    edit(
        "audit.json",
        lambda audit: (audit.pop("guarded"), audit.pop("circumstances"), audit["entries"][0].pop("unlisted")),
    )
    assert "give it with --before or --after" in refusal(capfd, *ALL)
    document = pack("--before", "before.json", "--after", "after.json", *ALL, code=1)
    assert (document["outcome"], len(document["reports"])) == ("gone", len(ALL))
    assert "is the word of" in said(document, "open_points")


def test_the_hashes_overrule_the_user(capfd):
    assert "had loaded no hardened file" in refusal(capfd, "--after", "before.json", "rewrite.json")


def test_reports_as_pages_and_as_editors_save_them():
    usual = pack(*ALL, code=0)
    for name, encoding in (("before.json", "utf-8"), ("after.json", "utf-8-sig")):
        Path(name).write_text(json.dumps(read(name), indent=2), encoding, newline="\r\n")
    document = pack(*ALL[:2], "rewrite.html", "verify.html", *ALL[2:], code=0)
    assert all(document[key] == usual[key] for key in ("secrets", "files", "proved", "measured", "limits"))


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (lambda: KEY, "not a report"),
        (lambda: b"", "not a report"),
        (lambda: Path("after.json").read_text().encode("utf-16"), "not saved as UTF-8"),
        (lambda: b"[" * 100000, "not a report"),
        (lambda: b'{"format": ["x"]}', "not a report of zeroize-rewrite"),
        (lambda: Path("after.json").read_bytes()[:300], "cut short"),
        (lambda: json.dumps(read("after.json") | {"version": 2}).encode(), "newer"),
        (lambda: json.dumps(read("after.json") | {"finds": 3}).encode(), "damaged"),
        (lambda: json.dumps(read("kept.json") | {"verdict": "nothing found"}).encode(), "does not follow"),
        (lambda: json.dumps(read("audit-stock.json") | {"verdict": "clean"}).encode(), "does not follow"),
    ],
)
def test_bad_reports(capfd, content, text):
    Path("bad.json").write_bytes(content())
    assert text in refusal(capfd, "rewrite.json", "bad.json")


def test_bad_usage(capfd):
    assert "no report" in refusal(capfd)
    assert "No such file" in refusal(capfd, "missing.json")
    assert ".html for the page" in refusal(capfd, *ALL, "-o", "pack.pdf")
    assert "an input" in refusal(capfd, *ALL, "-o", "after.json")
    assert "takes the report of a search" in refusal(capfd, "--before", "audit.json")


def test_the_folder_of_app(capfd, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", os.getcwd())
    assert main(["app", "./signer", "--add=libmix", "--no-cache", "-o", "app"]) == 0
    assert main(["search", "--secret-file=key.bin", "--report=run.json", "--", "app/run", "./signer"]) == 0
    document = pack("before.json", "run.json", "app", code=0)
    assert [report["kind"] for report in document["reports"]] == ["search", "search", "app", "rewrite"]
    assert [run["wipes_heap"] for run in document["searches"]] == [False, True]
    Path("pack.html").unlink()
    edit("app/app.json", lambda app: app["copies"][0].update(copy_sha256="ab" * 32))
    assert "the hashes do not agree" in refusal(capfd, "app")


def test_the_report_of_a_package():
    with zipfile.ZipFile("mix-1.2-py3-none-linux_x86_64.whl", "w") as wheel:
        wheel.write("libmix.so.1", "mix/libmix.so.1")
        wheel.writestr("mix-1.2.dist-info/METADATA", "Metadata-Version: 2.1\nName: mix\nVersion: 1.2\n")
        wheel.writestr("mix-1.2.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-linux_x86_64\n")
        wheel.writestr("mix-1.2.dist-info/RECORD", "mix/libmix.so.1,,\n")
    words = ["--add=libmix", "--returns=scalar", "--no-cache", "--report=wheel.json", "-o", "out/"]
    assert main([wheel.filename, *words]) == 0
    document = pack("wheel.json", "before.json", "after.json", code=0)
    assert [(file["name"], file["package"]) for file in document["files"]] == [("libmix.so.1", "mix 1.2")]
    assert read("pack.json")["subject"][0] == {
        "name": wheel.filename,
        "digest": {"sha256": sha256(f"out/{wheel.filename}")},
    }


def test_a_package_is_named_only_for_its_own_bytes():
    library = INSTALLED["libsodium"].path
    version = tool("dpkg-query", "--show", "--showformat=${Version}", "libsodium23")
    assert installed_package(library, sha256(library)) == f"libsodium23 {version}"
    assert installed_package(library, "0" * 64) is None
    assert installed_package(Path("libmix.so.1"), sha256("libmix.so.1")) is None


@pytest.fixture
def crowded():
    """A pack with secrets left, more of them than the first screen has rows, and a hostile name wherever one can be."""

    def multiply(search):
        names = [HOSTILE.replace("/", "\\"), *(f"key{n}.bin" for n in range(60))]
        search["secrets"] = [search["secrets"][0] | {"name": name, "finds": 1} for name in names]
        search["finds"] = [search["finds"][0] | {"secret": name} for name in names]
        search["processes"][0]["program"] = "<b>signer\u202e"

    edit("before.json", multiply)
    edit("kept.json", multiply)
    uncovered = [{"name": f"{HOSTILE}{n}", "grade": "uncovered", "reason": "it is odd"} for n in range(80)]
    edit("rewrite.json", lambda r: r.update(entries=[r["entries"][0] | each for each in uncovered], notes=[HOSTILE]))
    return pack("before.json", "kept.json", *ALL[2:], code=1)


def test_the_first_screen_is_the_test(crowded, tmp_path):
    steps = """
        seen.bottom = one("#test").getBoundingClientRect().bottom;
        seen.overflow = page.documentElement.scrollWidth > page.documentElement.clientWidth;
        seen.outcome = one("#outcome").innerText;
        seen.tint = page.defaultView.getComputedStyle(one("#outcome")).backgroundColor;
        seen.rows = all("#test tbody tr").map((row) => [...row.cells].map((cell) => cell.textContent));
        seen.headings = all("h2").map((heading) => heading.textContent);
        seen.foreign = all("img, [src], [onerror], main script, h1 b, a:not([href^='#'])").length;
        seen.dead = all("a").filter((link) => !one(link.getAttribute("href"))).length;
        seen.text = one("main").innerText;"""
    seen = browse(tmp_path, Path("pack.html").read_bytes(), steps)
    assert seen["bottom"] <= 768 and not seen["overflow"]
    assert seen["outcome"].startswith("Secrets are left after hardening") and seen["tint"] == "rgb(253, 238, 234)"
    assert seen["rows"][1] == ["key0.bin", "Found: 1 copy in dead stack", "Found: 1 copy in file data"]
    assert seen["rows"][5][::2] == ["56 more, listed at the end", "56 of 56 found: 56 copies in file data"]
    assert seen["headings"][1:7] == [
        "Files", "Reports, dates and processor", "What is proved", "What is measured", "What is assumed", "Limits",
    ]  # fmt: skip
    assert (seen["foreign"], seen["dead"]) == (0, 0)
    assert f"{SHOWN}79 is not wiped" in seen["text"] and not re.search("[\x1b\u202e]", seen["text"])
    assert "It is not a certification" in seen["text"]


def test_it_prints_whole(crowded, tmp_path):
    need("pdftotext")
    chromium(tmp_path, "--no-pdf-header-footer", "--print-to-pdf=pack.pdf", Path("pack.html").absolute().as_uri())
    text = tool("pdftotext", "-raw", "pack.pdf", "-")
    pages, printed = text.count("\f"), "".join(text.split())
    claims = [
        c["text"]
        for key in ("open_points", "agreements", "proved", "measured", "assumed", "limits")
        for c in crowded[key]
    ]
    hashes = [*map(sha256, ("libmix.so.1", "hardened/libmix.so.1", "kept.json"))]
    for each in [crowded["headline"], *claims, *hashes, *(row["name"] for row in crowded["secrets"])]:
        assert "".join(each.replace("`", "").split()) in printed
    assert pages > 3 and f"Page{pages}of{pages}" in printed
