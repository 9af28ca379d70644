"""The functions of the audit module and of the preloaded one, each against a model. Undefined behaviour traps."""

import ctypes
import itertools
import os
import subprocess
import sys
from ctypes import POINTER, byref, c_bool, c_char_p, c_size_t, c_void_p

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.building import tool
from zeroize_patches.runtime.build import SOURCES
from zeroize_rewrite._app.launch import Launch
from zeroize_rewrite._batch.settings import Copy, KnownFile, Settings, Setup, Use, Variable, known_file

STRINGS = POINTER(c_char_p)
RESULTS = {
    c_bool: "write_tuning",
    c_char_p: "expand_origin folder_of_module folder_in_audit_list",
    c_size_t: "room_for_additions room_for_command auxiliary_value",
    c_void_p: "find_tuning library_copy",
    STRINGS: "with_additions arguments_before",
}
FILES = (
    "*.c app/*.c symbols/*.c loader/[fot]*.c children/additions.c children/shell.c children/next.c children/children.c"
)
# Without a constructor or any wrapper of exec, the library leaves the test's own process alone.
STUB = "void find_next_starters(void) {} void share_descriptors(void) {}"
VARIABLES = Variable("LD_AUDIT", "a", is_in_folder=True), Variable("LD_PRELOAD", "p"), Variable("D", "d", True)
STARTED_WITH = b"LD_AUDIT=/f/a", b"LD_PRELOAD=p", b"D=d"
AT_PAGESZ, GUARD = 6, b"\xa5" * 64


@pytest.fixture(scope="module")
def c(tmp_path_factory):
    path = tmp_path_factory.mktemp("loader") / "logic.so"
    sources = [source for pattern in FILES.split() for source in SOURCES.glob(pattern)]
    flags = "-O1", "-D_GNU_SOURCE", "-ffreestanding", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
    tool(
        "gcc",
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic",
        *flags,
        f"-I{SOURCES}",
        *sources,
        "-xc",
        "-",
        "-o",
        path,
        input=STUB,
    )
    library = ctypes.CDLL(str(path))
    for result, names in RESULTS.items():
        for name in names.split():
            getattr(library, name).restype = result
    return library


def array(*entries):
    return (c_char_p * (len(entries) + 1))(*entries)


def entries_of(pointer):
    return list(itertools.takewhile(lambda entry: entry is not None, map(pointer.__getitem__, itertools.count())))


def placed(c, settings, folder):
    struct = ctypes.create_string_buffer(256)
    struct.fields = settings.encode()
    c.read_settings(struct.fields, struct)
    c.place_in_folder(struct, folder)
    return struct


ENTRIES = st.builds(
    bytes.__add__,
    st.sampled_from([b"LD_AUDIT=", b"LD_PRELOAD=", b"D=", b"LD_AUDITS=", b"X"]),
    st.sampled_from([b"", b"x", b"p", b"x:p", b"p:x", b"/f/a", b"x:/f/a", b"/f/ab", b":"]),
)


@given(st.lists(ENTRIES, max_size=4, unique_by=lambda entry: entry.partition(b"=")[0]))
def test_what_is_added_covers_the_child_and_is_hidden_again(c, entries):
    settings, additions = placed(c, Settings([], plain=Setup(VARIABLES)), b"/f"), ctypes.create_string_buffer(64)
    c.plan_additions(settings, b"/f", array(*STARTED_WITH), additions)
    size, given_list = c.room_for_additions(additions, array(*entries)), array(*entries)
    room = ctypes.create_string_buffer(bytes(size) + GUARD)
    passed = entries_of(c.with_additions(additions, given_list, room)) if size else entries
    values = dict(entry.partition(b"=")[::2] for entry in passed)
    assert b"/f/a" in values[b"LD_AUDIT"].split(b":") and values[b"LD_PRELOAD"].split(b":")[0] == b"p"
    assert room.raw[size:-1] == GUARD

    strings = [ctypes.create_string_buffer(entry) for entry in passed]
    stack = (c_size_t * (len(passed) + 5))(*map(ctypes.addressof, strings), 0, AT_PAGESZ, 4096)
    c.hide_additions(additions, stack)
    assert entries_of(ctypes.cast(stack, STRINGS)) == entries
    assert c.auxiliary_value(stack, c_size_t(AT_PAGESZ)) == 4096


@pytest.mark.parametrize("text", ["", "it's", "'" * 99, '$(touch x) `y` \\ \n " é'])
def test_the_shell_takes_a_value_and_a_command_as_they_are(c, text, tmp_path):
    command, entry = b'printf %s "$0:$A" #' + os.fsencode(text.replace("\n", "")), os.fsencode(f"A={text}")
    size = c.room_for_command(command, c_size_t(len(entry) + 1))
    room = ctypes.create_string_buffer(bytes(size) + GUARD)
    c.write_command(room, command, array(), array(entry))
    assert subprocess.check_output(room.value, shell=True, text=True, cwd=tmp_path) == f"sh:{text}"
    assert (room.raw[size:-1], list(tmp_path.iterdir())) == (GUARD, [])


@given(st.integers(0, 8**10 - 513), st.integers(0, 8**11))
def test_the_last_tuning_is_read_and_changed_in_place(c, added, wanted):
    start = f"{Launch().tunable}:other=1:"
    text, size = ctypes.create_string_buffer(f"{start}{Launch(added_tls=added).tunable}:x".encode()), c_size_t()
    digits = c_void_p(c.find_tuning(text, byref(size)))
    assert size.value == 512 + added
    fits = c.write_tuning(digits, c_size_t(wanted))
    assert fits == (wanted < 8**10)
    assert text.value.decode() == f"{start}{Launch(added_tls=wanted - 512 if fits else added).tunable}:x"
    assert c.find_tuning(b"glibc.rtld.optional_static_tls=0x999999999", byref(size)) is None


def test_origin(c):
    own = os.fsencode(os.path.dirname(os.path.realpath(sys.executable)))
    assert c.expand_origin(b"$ORIGIN/../x", b"/a/b.so") == c.expand_origin(b"${ORIGIN}/../x", b"/a/c") == b"/a/../x"
    assert c.expand_origin(b"$ORIGIN/x", b"") == own + b"/x"
    for path in (b"/x", b"$ORIGINAL/x", b"$ORIGIN/" + b"x" * 9999):
        assert c.expand_origin(path, b"/a/b.so") == path


def test_a_module_finds_the_folder_with_its_marker(c, tmp_path):
    assert [c.folder_of_module(path) for path in (b"", b"/", b"/a/b", b"a/loader/b/c", b"/a/b/c/d")] == [None] * 5
    (tmp_path / "marker").touch()
    entry = b"LD_AUDIT=::x:/other/loader/p/m:%s/loader/$PLATFORM/m" % bytes(tmp_path)
    assert c.folder_in_audit_list(array(b"LD_AUDIT=", entry), b"marker") == bytes(tmp_path)
    assert c.folder_in_audit_list(array(entry), b"absent") is None


def test_a_copy_stands_for_one_file_while_that_is_unchanged(c, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("stock", "kept", "twin", "copy"):
        (tmp_path / name).write_text("same")
    os.symlink("stock", "link")
    program = Copy(KnownFile(str(tmp_path / "twin"), 4), "copy", "kept", Use.MAPPED)
    settings = placed(c, Settings([program, Copy(known_file(tmp_path / "stock"), "copy", "kept")]), bytes(tmp_path))
    found = [bool(c.library_copy(settings, path)) for path in (b"./stock", b"./link", b"stock", b"./twin", b"./")]
    assert found == [True, True, False, False, False]
    (tmp_path / "stock").write_text("next")
    assert not c.library_copy(settings, b"./stock")


@pytest.mark.parametrize("words", [[], [b""], [b"a", b"b", b"c"]])
def test_the_arguments_are_found_from_the_environment(c, words):
    stack = array(len(words), *words, None, b"A=1")
    assert entries_of(c.arguments_before(byref(stack, 8 * (len(words) + 2)))) == words
