"""The form in which a hardened file stores its manifest, and what all that is added costs in size."""

import lzma
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.building import ROOT
from support.installed import INSTALLED
from zeroize_analysis.elf.image import Image
from zeroize_rewrite import InputError
from zeroize_rewrite._core.manifest import format_3, manifest_note, read_manifest
from zeroize_rewrite._core.manifest.columns import by_columns, by_rows

LEAVES = st.none() | st.booleans() | st.integers(-3, 3) | st.sampled_from(["", "mark"])
NAMES = st.sampled_from(["real", "shape"])
ROWS = st.recursive(LEAVES, lambda part: st.lists(part, max_size=2) | st.dictionaries(NAMES, part), max_leaves=4)
# Tables whose rows are all alike, and then with a few that are not.
TABLES = st.builds(
    lambda row, odd: [[3 * n, {"real": n * n, "shape": row}] for n in range(9)] + odd, ROWS, st.lists(ROWS, max_size=2)
)


@settings(derandomize=True, database=None, deadline=None)
@given(TABLES | st.lists(ROWS, min_size=8, max_size=10) | ROWS.map(lambda row: [row] * 8))
def test_a_table_comes_back_as_it_was(table):
    assert repr(by_rows(by_columns({"entries": table}))) == repr({"entries": table})


def test_addresses_are_stored_as_steps():
    table = [[address, {"shape": "fixed"}] for address in range(40, 360, 40)]
    assert by_columns(table) == {"$columns": [{"$steps": [40] * 8}, {"$fields": {"shape": ["fixed"] * 8}}]}


@pytest.mark.parametrize(
    "content",
    ['{"$steps": [[]]}', '{"$steps": ["x"]}', '{"$columns": [[1], []]}', '{"$columns": 1}', "[" * 100_000, "{}"],
    ids=lambda content: content[:24],
)
def test_damaged_columns_are_named(workshop, harden, content):
    data = harden(workshop.library("small")).path.read_bytes()
    start, packed = Image(data).offset(manifest_note(Image(data)).address), lzma.compress(content.encode())
    with pytest.raises(InputError, match="note is damaged"):
        read_manifest(Image(data[:start] + packed + data[start + len(packed) :]))


@pytest.mark.parametrize("name", ["libdepth.so", "libresizes.so", "libunwinding.so"])
def test_a_released_manifest_opens_whole(name):
    """The first sample was hardened with no options, and the others with --isolate and --wipe-heap."""
    with tarfile.open(ROOT / "tests/released/format-2.tar.xz") as archive:
        image = Image(archive.extractfile(name).read())
    manifest, stored = read_manifest(image), format_3.parse(manifest_note(image).content)
    again = format_3.parse(format_3.encode(manifest))
    assert "harden the stock file again" in manifest.outdated
    assert holds(again, stored | {"version": 3, "doors": again["doors"], "detours": again["detours"]})
    assert [door.target for _, door in manifest.doors] == [door[0] for _, door in stored["doors"]]
    steps = [step for _, detour in stored["detours"] for step in detour[0]]
    assert [step.address for step in manifest.additions.steps] == [step[0] for step in steps]


def holds(new, old):
    """Format 3 adds fields at the end of a record."""
    if isinstance(old, dict):
        return all(holds(new[name], value) for name, value in old.items())
    return len(new) >= len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("libsodium", 0.19),
        pytest.param("libsodium", 0.18, marks=pytest.mark.xfail(strict=True, reason="it grows by 18.9%")),
        pytest.param("libcrypto", 0.20, marks=pytest.mark.slow),
    ],
)
def test_a_library_grows_by_no_more_than_its_goal(harden, name, most):
    stock = INSTALLED[name].path
    assert harden(stock).path.stat().st_size <= (1 + most) * stock.stat().st_size
