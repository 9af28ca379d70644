"""Libraries are found where the real loader finds them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.building import need, tool
from zeroize_rewrite import InputError
from zeroize_rewrite._system.dependencies import LoadOrder, load_orders
from zeroize_rewrite._system.linking import read_linking
from zeroize_rewrite._system.locate import search
from zeroize_rewrite._system.system_loader import LOADER, system_loader

RPATH, RUNPATH = "-Wl,--disable-new-dtags,-rpath,", "-Wl,--enable-new-dtags,-rpath,"
OLD_PROCESSOR = "glibc.cpu.hwcaps=-AVX2"


class Tree:
    """bin/main needs libmiddle.so, which needs libleaf.so.1."""

    def __init__(self, root, compiler="gcc"):
        self.root, self.compiler = root, compiler
        self.leaf = self._link("build/libleaf.so.1", "int leaf(void) { return 0; }", "-shared")

    def _link(self, name, source, *flags):
        output = self.root / name
        output.parent.mkdir(parents=True, exist_ok=True)
        soname = [f"-Wl,-soname,{output.name}"] if "-shared" in flags else []
        tool(self.compiler, "-fPIC", "-xc", "-", "-xnone", *filter(None, flags), *soname, "-o", output, input=source)
        return output

    def program(self, flag="", middle_flag=""):
        source = "int leaf(void); int middle(void) { return leaf(); }"
        middle = self._link("middle/libmiddle.so", source, "-shared", self.leaf, middle_flag)
        source = "int middle(void); int main(void) { return middle(); }"
        return self._link("bin/main", source, middle, f"-Wl,-rpath-link,{self.leaf.parent}", flag)

    def place(self, *folders, name="libleaf.so.1"):
        for folder in folders:
            (self.root / folder).mkdir(parents=True, exist_ok=True)
            copy = Path(shutil.copy(self.leaf, self.root / folder / name))
        return copy


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    return Tree(tmp_path)


def loaded(program, library_path=""):
    """What the real loader maps, in its order, without itself."""
    environment = os.environ | {"LD_LIBRARY_PATH": library_path, "LD_TRACE_LOADED_OBJECTS": "1"}
    printed = tool(program, env=environment)
    paths = re.findall(r"(?m)^\t(?:\S+ => )?(.*) \(0x", printed)
    return [Path(path).resolve() for path in paths if os.path.exists(path) and not LOADER.samefile(path)]


def found(program, library_path=""):
    order = LoadOrder(read_linking(program), library_path)
    return [file.path.resolve() for file in order.files[1:] if not LOADER.samefile(file.path)]


def search_in(name, *folders):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", ":".join(folders))
        return search(name)


def leaf_folder(paths, root):
    return next((str(path.parent.relative_to(root)) for path in paths if path.name == "libleaf.so.1"), None)


@pytest.mark.parametrize(
    ("program_flag", "middle_flag", "library_path", "expected"),
    [
        (RPATH + "$ORIGIN/../a", "", "middle:b", "a"),  # RPATH is inherited, and comes before the variable
        (RUNPATH + "$ORIGIN/../a", "", "middle", None),  # RUNPATH is not
        (RPATH + "$ORIGIN/../a", RPATH + "${ORIGIN}/../b", "middle", "b"),
        (RPATH + "$ORIGIN/../a", RUNPATH + "$ORIGIN/../b", "middle", "b"),  # a RUNPATH turns every RPATH off
        ("", RUNPATH + "$ORIGIN/../b", "middle:a", "a"),
        ("", "", "middle;b;a", "b"),
        ("", "", "middle::a", "."),
        ("", "", "middle:$ORIGIN/../b", "b"),
    ],
)
def test_the_order_of_search(tree, program_flag, middle_flag, library_path, expected):
    tree.place("a", "b", ".")
    program = tree.program(program_flag, middle_flag)
    assert found(program, library_path) == loaded(program, library_path)
    assert leaf_folder(found(program, library_path), tree.root) == expected


@pytest.mark.parametrize("tunables", ["", OLD_PROCESSOR])
def test_subfolders_for_this_processor(tree, monkeypatch, tunables):
    monkeypatch.setenv("GLIBC_TUNABLES", tunables)
    folders = [*(f"a/glibc-hwcaps/x86-64-v{level}" for level in (2, 3, 4, 9)), "a/tls", "a/x86_64", "a/haswell", "a"]
    tree.place(*folders)
    program, seen = tree.program(), []
    while folder := leaf_folder(loaded(program, "middle:a"), tree.root):
        assert leaf_folder(found(program, "middle:a"), tree.root) == folder
        assert search_in("libleaf.so", "a") == Path(folder, "libleaf.so.1")
        seen.append(folder)
        Path(folder, "libleaf.so.1").unlink()
    assert search_in("libleaf.so", "a") is None
    assert {"a/glibc-hwcaps/x86-64-v2", "a"} <= set(seen)


@pytest.mark.parametrize("token", ["$LIB", "${PLATFORM}"])
def test_tokens(tree, token):
    tree.place(*(f"a/{name}" for name in ("lib", "lib64", "lib/x86_64-linux-gnu", "x86_64", "haswell")))
    program = tree.program(middle_flag=f"{RUNPATH}$ORIGIN/../a/{token}")
    assert found(program, "middle") == loaded(program, "middle")
    assert leaf_folder(found(program, "middle"), tree.root)


@pytest.mark.parametrize(("offset", "content"), [(4, b"\1"), (18, b"\xb7\0")], ids=["32-bit", "AArch64"])
def test_a_copy_for_another_processor_is_passed_over(tree, offset, content):
    with tree.place("b", "a").open("r+b") as foreign:
        foreign.seek(offset)
        foreign.write(content)
    program = tree.program()
    assert found(program, "middle:a:b") == loaded(program, "middle:a:b")
    assert search_in("libleaf.so.1", "a", "b") == Path("b/libleaf.so.1")


def test_origin_follows_a_link_to_the_program(tree):
    tree.place("a")
    link = tree.root / "far/away/main"
    link.parent.mkdir(parents=True)
    link.symlink_to(tree.program(RPATH + "$ORIGIN/../a:$ORIGIN/../middle"))
    assert found(link) == loaded(link)
    assert leaf_folder(found(link), tree.root) == "a"


def test_a_module_inherits_the_programs_rpath_and_loaded_names(tree):
    tree.place("a", "b")
    files = [read_linking(tree.program(RPATH + "$ORIGIN/../a:$ORIGIN/../middle"))]
    flags = "-shared", tree.leaf, RUNPATH + "$ORIGIN/b"
    files.append(read_linking(tree._link("module.so", "int leaf(void); int f(void) { return leaf(); }", *flags)))
    (together,), (alone,) = load_orders(files, "", ""), load_orders(files[1:], "", "")
    assert [file.path.parent.name for file in together.files if "leaf" in file.path.name] == ["a"]
    assert [file.path.parent.name for file in alone.files if "leaf" in file.path.name] == ["b"]


@pytest.mark.parametrize("name", ["git", "gdb", "openssl", "curl"])
def test_real_programs(name):
    need(name)
    program = Path(shutil.which(name))
    assert found(program) == loaded(program) != []


@pytest.mark.parametrize("tunables", ["", OLD_PROCESSOR])
@pytest.mark.parametrize("layout", ["new", "compat"])
def test_the_cache(tree, monkeypatch, tunables, layout):
    """The loader reads only /etc/ld.so.cache, so ours is mounted there, in a namespace of this test's own."""
    need("unshare", "/sbin/ldconfig")
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    monkeypatch.setenv("GLIBC_TUNABLES", tunables)
    tree.place("a", "b")
    if layout == "new":  # ldconfig crashes on subfolders in the other layout
        tree.place("b/tls", "b/haswell", *(f"b/glibc-hwcaps/x86-64-v{level}" for level in (2, 3, 4)))
    program, cache, seen = tree.program(), tree.root / "cache", []
    Path("conf").write_text(f"{tree.root}/a\n{tree.root}/b\n")
    script = "mount --bind cache /etc/ld.so.cache && LD_TRACE_LOADED_OBJECTS=1 LD_LIBRARY_PATH=middle exec $0"
    while "a" not in seen:
        tool("/sbin/ldconfig", "-X", "-i", "-c", layout, "-f", "conf", "-C", cache)
        chosen = re.search(r"libleaf.so.1 => (\S+)", tool("unshare", "-rm", "sh", "-c", script, program))[1]
        assert system_loader().cached(cache)["libleaf.so.1"] == chosen
        seen.append(leaf_folder([Path(chosen)], tree.root))
        os.unlink(chosen)


def test_a_damaged_cache_is_an_empty_one(tmp_path):
    (tmp_path / "cache").write_bytes(Path("/etc/ld.so.cache").read_bytes()[:100])
    assert system_loader().cached(tmp_path / "cache") == system_loader().cached(tmp_path / "none") == {}


def test_musl(tmp_path, monkeypatch):
    need("musl-gcc")
    monkeypatch.chdir(tmp_path)
    tree = Tree(tmp_path, "musl-gcc")
    tree.place("a", "a/glibc-hwcaps/x86-64-v2", "b")
    program = tree.program(RUNPATH + "$ORIGIN/../a")
    for library_path, expected in (("middle", "a"), ("middle:b", "b")):
        printed = tool(read_linking(program).interpreter, "--list", program, env={"LD_LIBRARY_PATH": library_path})
        assert Path(re.search(r"libleaf.so.1 => (\S+)", printed)[1]).resolve().parent.name == expected
        assert leaf_folder(found(program, library_path), tmp_path) == expected


def test_a_name_without_a_version_finds_the_highest(tree):
    for name in ("libleaf.so.2", "libleaf.so.10", "libleaf.so.10.1", "libleaf.so.11.bak"):
        tree.place("a", name=name)
    tree.place("b", name="libleaf.so")
    assert search_in("libleaf.so", "a", "b") == Path("a/libleaf.so.10")
    assert search("libsodium.so").resolve() == search("libsodium.so.23").resolve()


def test_a_name_with_a_version_is_taken_as_it_is(tree):
    tree.place("a", name="libleaf.so.1.2")
    tree.place("b")
    assert search_in("libleaf.so.1", "a", "b") == Path("b/libleaf.so.1")


def test_neither_the_program_nor_its_interpreter_is_run(tree):
    source = '#include <fcntl.h>\nint main(void) { return creat("ran", 0600) < 0; }'
    interpreter = tree._link("interpreter", source, "-static")
    program = tree.program(f"-Wl,--dynamic-linker={interpreter}")
    assert [missing.name for missing in LoadOrder(read_linking(program)).missing] == ["libmiddle.so"]
    assert not Path("ran").exists()


@pytest.mark.parametrize("length", [0, 3, 20, 64, 700, 5000])
def test_a_truncated_file_is_named(tree, length):
    Path("cut").write_bytes(tree.leaf.read_bytes()[:length])
    with pytest.raises(InputError, match=r"^cut: (it is not an ELF file|truncated or inconsistent)"):
        read_linking(Path("cut"))


@pytest.mark.parametrize("flag", ["-Wl,--hash-style=gnu", "-Wl,--hash-style=sysv", "-fvisibility=hidden"])
def test_the_symbols_are_those_that_readelf_lists(tree, flag):
    source = "int puts(); __attribute__((weak)) int maybe(); int own(void) { return puts() + maybe(); }"
    for path in (tree._link("a.so", source, "-shared", "-fno-builtin", flag), search("libsodium.so")):
        rows = [line.split() for line in tool("readelf", "--dyn-syms", "-W", path).splitlines()[3:]]
        symbols = [(row[4], row[6], row[7].partition("@")[0]) for row in rows if len(row) > 7]
        file = read_linking(path)
        assert file.defines == {name for _, section, name in symbols if section != "UND"}
        assert file.imports == {name for binding, section, name in symbols if (binding, section) == ("GLOBAL", "UND")}
