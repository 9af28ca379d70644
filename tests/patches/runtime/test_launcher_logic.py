"""The launcher's functions, each against a model in Python. Undefined behaviour traps."""

import ctypes
import itertools
import os
from ctypes import POINTER, c_bool, c_char_p
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.building import tool
from zeroize_patches.runtime.build import SOURCES, targets

STRINGS = POINTER(c_char_p)
RESULTS = {
    c_bool: "text_contains text_equals is_for_the_loader has_same_bytes is_same_file parse_script",
    c_char_p: "base_name find_entry variable real_path fill_unit",
    STRINGS: "with_first with_default places_of",
}
CHUNK = 32768


def words(letters):
    return st.text(letters, max_size=6).map(os.fsencode)


def array(entries):
    return (c_char_p * (len(entries) + 1))(*entries)


def entries_of(pointer):
    return list(itertools.takewhile(lambda entry: entry is not None, map(pointer.__getitem__, itertools.count())))


@pytest.fixture(scope="module")
def c(tmp_path_factory):
    path = tmp_path_factory.mktemp("launcher") / "logic.so"
    target = next(each for each in targets() if each.name == "launcher")
    sources = [source for source in target.sources if source.name != "main.c"]
    flags = "-O1", "-D_GNU_SOURCE", "-ffreestanding", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
    tool("gcc", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags, f"-I{SOURCES}", *sources, "-o", path)
    library = ctypes.CDLL(str(path))
    for result, names in RESULTS.items():
        for name in names.split():
            getattr(library, name).restype = result
    return library


@given(words("ab:/é"), words("ab"))
def test_text(c, text, part):
    assert c.text_contains(text, part) == (part in text)
    assert c.text_equals(text, part) == (text == part)
    assert (c.find_entry(text, part) is not None) == (part in text.split(b":"))
    assert c.base_name(text) == os.path.basename(text)


@given(st.lists(words("Aa=:") | words("ab:").map(b"A=".__add__), max_size=5))
def test_only_the_named_variable_changes(c, entries):
    def with_a(entry):
        if not entry.startswith(b"A=") or b"a" in entry[2:].split(b":"):
            return entry
        return b"A=a:" + entry[2:] if entry[2:] else b"A=a"

    values = [entry[2:] for entry in entries if entry.startswith(b"A=")]
    added = [] if values else [b"A=a"]
    given_list = array(entries)
    assert c.variable(given_list, b"A") == next(iter(values), None)
    assert entries_of(c.with_default(given_list, b"A", b"a")) == entries + added
    assert entries_of(c.with_first(given_list, b"A", b"a")) == [*map(with_a, entries), *added]


@given(words("ab:"))
def test_where_a_command_is_looked_for(c, path):
    assert entries_of(c.places_of(b"x", path)) == [os.path.join(folder, b"x") for folder in path.split(b":")]
    assert entries_of(c.places_of(b"a/x", path)) == [b"a/x"]


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (b"#!/a\nb c", [b"/a", None]),
        (b"#! \t/a \t-b  c \t\n", [b"/a", b"-b  c"]),
        (b"#!a ", [b"a", None]),
        (b"#!/a\r\n", [b"/a\r", None]),
        (b"#!/a b\0c\n", [b"/a", b"b"]),
        *((start, None) for start in (b"", b"#", b"#!", b"#! \n/a", b" #!/a")),
    ],
)
def test_the_first_line_of_a_script(c, start, expected):
    buffer, script = ctypes.create_string_buffer(start), (c_char_p * 2)()
    assert (list(script) if c.parse_script(buffer, script) else None) == expected


def test_which_folders_the_loader_takes(c):
    assert all(c.is_for_the_loader(name) for name in (b"/a b", b"/$HOME", b"/$", b"/\xff'\""))
    refused = b":", b";", b"\n", b"\x7f", b"$ORIGIN", b"$$LIB", b"$PLATFORM", b"${"
    assert not any(c.is_for_the_loader(b"/a" + part) for part in refused)


def test_the_folder_is_quoted_for_systemd(c):
    assert c.fill_unit(b"<\1|\2>%", b'/"\\%$') == rb"</\"\\%%$|/\"\\%%$$>%"


@pytest.mark.parametrize("size", [1, 7, 8, 9, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + 5])
def test_every_difference_between_two_files_is_seen(c, tmp_path, size):
    one, other, content = tmp_path / "one", tmp_path / "other", b"\1" * size
    one.write_bytes(content)
    changed = [content[:at] + b"\2" + content[at + 1 :] for at in (0, size // 2, size - 1)]
    for candidate in (content, content[:-1], content + b"\0", *changed):
        other.write_bytes(candidate)
        assert c.has_same_bytes(bytes(one), bytes(other)) == (candidate == content)
    assert not c.is_same_file(bytes(one), bytes(other))


def test_only_regular_files_are_read_and_none_stays_open(c, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (empty := tmp_path / "empty").touch()
    before = os.listdir("/proc/self/fd")
    for path in (tmp_path / "pipe", tmp_path / "absent", tmp_path, Path(os.devnull), empty):
        assert c.has_same_bytes(bytes(path), bytes(empty)) == (path == empty)
    assert os.listdir("/proc/self/fd") == before


def test_links_are_followed_without_proc(c, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a/b").mkdir(parents=True)
    for link, target in {"down": "a/b", "a/up": "..", "a/b/far": tmp_path / "down", "loop": "loop"}.items():
        Path(link).symlink_to(target)
    for parts in itertools.product(("a", "b", "down", "up", "far", "loop", ".", "..", ""), repeat=3):
        path = os.fsencode("/".join(parts))
        assert c.real_path(path) == (os.path.realpath(path) if os.path.exists(path) else None), path
