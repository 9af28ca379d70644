"""The form in which a hardened file stores its manifest, and what all that is added costs in size."""

import lzma
import sys
import tarfile

import pytest
from core.test_elf_tools import assert_accounted_for, complaints, edited_copy
from hypothesis import given, settings
from hypothesis import strategies as st
from support.building import ROOT, tool
from support.installed import INSTALLED
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import PT
from zeroize_analysis.elf.symbol_tables import symbol_tables
from zeroize_rewrite import InputError
from zeroize_rewrite._core.manifest import encode_note, format_3, manifest_note, read_manifest
from zeroize_rewrite._core.manifest.columns import by_columns, by_rows
from zeroize_rewrite._core.patch.spare_room import SpareRoom
from zeroize_rewrite._core.verify.accounts.whole_file import account_for_bytes
from zeroize_rewrite._core.verify.breach import BreachError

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
    ("name", "most"), [("libsodium", 0.18), pytest.param("libcrypto", 0.20, marks=pytest.mark.slow)]
)
def test_a_library_grows_by_no_more_than_its_goal(harden, name, most):
    stock = INSTALLED[name].path
    assert harden(stock).path.stat().st_size <= (1 + most) * stock.stat().st_size


def test_the_manifest_takes_the_place_of_the_stock_unwind_index(harden):
    stock = INSTALLED["libsodium"].path
    index, hardened = Image(stock.read_bytes()).segment(PT.EH_FRAME), Image(harden(stock).path.read_bytes())
    assert manifest_note(hardened).address == index.address != hardened.segment(PT.EH_FRAME).address


@pytest.mark.parametrize("edit", ["strip", "eu-strip", "objcopy", "debuglink", "patchelf", "auditwheel"])
def test_a_manifest_in_that_place_survives_editing(harden, tmp_path, edit):
    stock = INSTALLED["libsodium"].path
    hardened = harden(stock).path
    edited = edited_copy(hardened, tmp_path, edit)
    assert read_manifest(Image(edited.read_bytes())) == read_manifest(Image(hardened.read_bytes()))
    assert tool(sys.executable, "-Sc", f"import ctypes; print(ctypes.CDLL({str(edited)!r}).sodium_init())") == "0\n"
    if edit not in ("patchelf", "auditwheel"):
        assert_accounted_for(stock, edited)
    assert complaints(hardened) - complaints(stock) == set()


@pytest.mark.parametrize("names_it", [False, True])
def test_an_index_that_the_code_refers_to_is_left_alone(tmp_path, names_it):
    body = "return __GNU_EH_FRAME_HDR;" if names_it else "return 0;"
    source = f'extern char __GNU_EH_FRAME_HDR[] __attribute__((visibility("hidden"))); char *f(void) {{ {body} }}'
    tool("gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "lib.so", input=source)
    assert (SpareRoom(Image((tmp_path / "lib.so").read_bytes())).take(4, 4) is None) == names_it


def test_a_manifest_on_the_stock_constants_is_a_breach(harden):
    stock = INSTALLED["libsodium"].path
    data = bytearray(harden(stock).path.read_bytes())
    image, before = Image(bytes(data)), Image(stock.read_bytes())
    note, moved = manifest_note(image), manifest_note(image).address - 64
    packed = image.read(note.address, note.size)
    data[image.offset(note.address) : image.offset(note.address) + note.size] = before.read(note.address, note.size)
    data[image.offset(moved) : image.offset(moved) + note.size] = packed
    image = Image(bytes(data).replace(note.record, encode_note(moved)))
    with pytest.raises(BreachError, match="lies on the stock file's own bytes"):
        account_for_bytes(before, image, read_manifest(image))


def test_the_packed_symbols_can_be_read_again(harden):
    image = Image(harden(INSTALLED["libsodium"].path).path.read_bytes())
    assert "zeroize.crypto_auth" in {symbol.name for table in symbol_tables(image) for symbol in table.symbols()}
