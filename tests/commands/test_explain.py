"""`explain`."""

import re
from xml.etree import ElementTree

import pytest
from support.building import Toolchain, tool
from zeroize_rewrite._cli import main
from zeroize_rewrite._commands.explain.call_graph import CallGraph, GraphNode
from zeroize_rewrite._commands.explain.graph_drawing import as_dot, as_svg


@pytest.fixture
def stock(workshop):
    return workshop.library("emulated", Toolchain(stripped=False))


@pytest.fixture
def explain(capsys):
    def explain(*words, code=0):
        assert main(["explain", *map(str, words)]) == code
        captured = capsys.readouterr()
        return captured.err if code else captured.out

    return explain


def test_it_agrees_with_the_report(stock, harden, explain):
    entry, output = harden(stock).report.entry("deep_for_one_key"), explain(stock, "deep_for_one_key")
    assert f"{entry.grade}: {entry.reason}" in output
    frames = re.findall(r"^ +([\d,]+) +([\d,]+)  (\S+)$", output, re.MULTILINE)
    assert [name.partition(".")[0] for _, _, name in frames] == ["deep_for_one_key", "deeper"]
    assert [size for size, _, _ in frames] == [f"{frame.size:,}" for frame in entry.path]
    assert frames[-1][1] == f"{entry.bound:,}"
    assert re.search(rf"^entry_{entry.address:x}:\n +{entry.trampoline:x}  \w", output, re.MULTILINE)
    assert re.search(rf"call {entry.address:#x} +; deep_for_one_key \(the real function\)", output)
    assert re.search(r"jmp 0x\w+ +; (finish|leave)_", output)


def test_options_change_the_answer(stock, explain, tmp_path):
    output = explain(stock, "unknown_import")
    assert re.search(r"kept registers: +rax", output) and "settle it with" in output
    assert "strtoul: table of the C library" in output
    policy = tmp_path / "policy.toml"
    policy.write_text("version = 1\n[allowances]\nimports = { strtoul = 3000 }")
    output = explain(stock, "unknown_import", "--returns", "scalar", "--policy", policy)
    assert "none but results" in output and "3,000  strtoul: policy" in output
    output = explain(stock, "deep", "--skip", "deep")
    assert "waived: left out by --skip" in output and "trampoline" not in output


def test_recursion_by_address(stock, harden, explain):
    output = explain(stock, hex(harden(stock).report.entry("deep_in_recursion").address))
    assert (
        output.startswith("deep_in_recursion at") and "because of recursion" in output and "no static bound" in output
    )


@pytest.mark.parametrize(
    ("symbol", "message"),
    [
        ("eigth", "did you mean 'eighth'?"),
        ("malloc", "imported from another library"),
        ("deep*", "is a glob"),
        ("deeper", "not an entry point"),
        ("0x1", "not the start of a function"),
        ("0xzz", "matches nothing"),
    ],
)
def test_a_wrong_symbol(stock, explain, symbol, message):
    assert message in explain(stock, symbol, code=2)


def test_a_hardened_library(stock, harden, explain):
    hardened = harden(stock)
    error = explain(hardened.path, "deep", code=2)
    assert "explain the stock library" in error and hardened.report.input.sha256 in error


SVG = "{http://www.w3.org/2000/svg}"
RED = "#cc3d1f"


def boxes(path):
    """For each box of a picture: its name, where it lies, and whether it is on the deepest path."""
    found = []
    for box in ElementTree.parse(path).iter(f"{SVG}g"):
        shape = box.find(f"{SVG}rect").attrib
        found.append((box.find(f"{SVG}title").text, int(shape["x"]), int(shape["y"]), shape["stroke"] == RED))
    return found


def test_the_graph_shows_the_deepest_path_along_its_top(stock, harden, explain, tmp_path):
    entry = harden(stock).report.entry("deep_for_one_key")
    output = explain(stock, entry.name, "--graph", tmp_path / "g.svg")
    assert f"second bound:    {entry.bound:,} bytes by angr's graph\n" in output
    deepest = [box for box in boxes(tmp_path / "g.svg") if box[3]]
    assert [name for name, *_ in sorted(deepest, key=lambda box: box[1])] == [frame.function for frame in entry.path]
    assert {y for _, _, y, _ in deepest} == {min(y for _, _, y, _ in boxes(tmp_path / "g.svg"))}
    assert f"the deepest path takes {entry.bound:,} bytes" in (tmp_path / "g.svg").read_text()


def test_the_graph_of_recursion_has_no_deepest_path(stock, explain, tmp_path):
    explain(stock, "deep_in_recursion", "--graph", tmp_path / "g.SVG")
    assert boxes(tmp_path / "g.SVG") and RED not in (tmp_path / "g.SVG").read_text()
    assert "no bound: recursion" in (tmp_path / "g.SVG").read_text()


def test_a_large_graph_is_cut_in_the_picture_and_whole_for_graphviz(explain, tmp_path):
    leaves = "".join(f"static void f{n}(void) {{ volatile char b[{16 * n + 16}]; b[0] = 0; }}" for n in range(90))
    source = f"{leaves} void top(void) {{ {''.join(f'f{n}();' for n in range(90))} }}"
    tool("gcc", "-shared", "-fPIC", "-fno-stack-protector", "-xc", "-", "-o", tmp_path / "libwide.so", input=source)
    for name in ("g.svg", "g.dot"):
        explain(tmp_path / "libwide.so", "top", "--graph", tmp_path / name)
    drawn = boxes(tmp_path / "g.svg")
    assert len({box[1:3] for box in drawn}) == 60 and [name for name, *_, is_red in drawn if is_red] == ["top", "f89"]
    assert "31 more boxes are left out" in (tmp_path / "g.svg").read_text()
    assert (tmp_path / "g.dot").read_text().count(" -> ") == 90


def test_a_hostile_name_stays_text_in_a_graph(tmp_path):
    name = '"]; x [URL=\\N </title><script>&amp;'
    graph = CallGraph(name, {0: GraphNode(name, "", False)}, {(0, 0): "both"}, [0], True)
    (tmp_path / "g.svg").write_text(as_svg(graph))
    assert [box[0] for box in boxes(tmp_path / "g.svg")] == [name] and "<script" not in as_svg(graph)
    assert r'n0 [label="\"]; x [URL=\\N </title><script>&amp;amp;\n", ' in as_dot(graph)


@pytest.mark.parametrize(("name", "message"), [("g.png", "must end in .svg or .dot"), ("folder.svg", "folder.svg")])
def test_a_graph_that_cannot_be_written_is_refused_before_the_work(stock, explain, tmp_path, name, message):
    (tmp_path / "folder.svg").mkdir()
    error = explain(stock, "deep", "--graph", tmp_path / name, code=2)
    assert message in error and "analysing" not in error
