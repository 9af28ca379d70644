"""Under `run`, a library's calls to its own exports are direct, unless another file may define one of them."""

import json
import re
from pathlib import Path

import pytest
from support.building import tool
from support.groups import KEY, LEFT, LOWER
from support.key_on_stack import library
from support.packing import command
from support.process_memory import waiting
from zeroize_rewrite import audit, verify
from zeroize_rewrite._app.build import AppRequest, build_app
from zeroize_rewrite._core.direct import encode_differences, other_form, split_differences
from zeroize_rewrite._errors import InputError, VerificationError
from zeroize_rewrite._progress import SILENT

__all__ = ["command"]
OWN = f"""{LOWER}
long zeroed, filled = 5;
__attribute__((weak)) long weak(void) {{ return zeroed + filled; }}
long jump(const unsigned char *key) {{ return shallow(key); }}
long op(const unsigned char *key) {{ return jump(key) + deep(key) + weak(); }}
"""
INTERPOSER = "long shallow(void) { return 1000; } long deep(void) { return 2000; }"
INTERPOSED = 3005
# `main STEP...` opens files, and prints the result of the last `op`, the key's pieces, and the files of its code.
MAIN = (
    KEY
    + LEFT
    + r"""
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
int main(int count, char **steps) {
    void *last = RTLD_DEFAULT;
    Lmid_t space = LM_ID_NEWLM;
    int waits = 0;
    for (char **step = steps + 1; *step; step++)
        if (**step == 'w') waits = 1;
        else if (**step == 'c') dlclose(last);
        else if (**step == 'm') last = dlmopen(space, *step + 1, RTLD_NOW), dlinfo(last, RTLD_DI_LMID, &space);
        else last = dlopen(*step + 1, RTLD_NOW | (**step == 'g' ? RTLD_GLOBAL : 0));
    long (*op)(const unsigned char *) = dlsym(last, "op");
    FILL;
    long result = op(key), left = LEFT(key);
    char line[4400];
    if (waits) return puts("done"), fflush(stdout), getchar(), 0;
    printf("%ld %ld\n", result, left);
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        if (strstr(line, " r-xp ") && strstr(line, "/libown")) fputs(strrchr(line, '/') + 1, stdout);
}
"""
)


@pytest.fixture(scope="module")
def place(workshop):
    """The stock files, and in out/ the folder for them."""

    def make(folder):
        own = library(folder, "own", OWN)
        library(folder, "interposer", INTERPOSER)
        library(folder, "oldhash", INTERPOSER, "-Wl,--hash-style=sysv")
        library(folder, "weak", "long weak(void) { return 0; }")
        library(folder, "filter", "int nothing;", "-Wl,--auxiliary=libinterposer.so")
        library(folder, "audit", "unsigned la_version(unsigned version) { return 1; }", "-nostdlib")
        programs = {
            "main": ("", ["-lown"]),
            "opener": ("", []),
            "defines": (INTERPOSER, ["-lown"]),
            "earlier": ("", ["-linterposer", "-lown"]),
            "later": ("", ["-lown", "-linterposer"]),
            "filtered": ("", ["-lfilter", "-lown"]),
        }
        for name, (more, needed) in programs.items():
            flags = "-O1", "-w", "-D_GNU_SOURCE", f"-L{folder}", f"-Wl,-z,now,--no-as-needed,-rpath,{folder}"
            tool("gcc", *flags, "-xc", "-", *needed, "-o", folder / name, input=MAIN + more)
        request = AppRequest(files=[str(folder / "main")], folder=folder / "out", adds=[str(own)], uses_cache=False)
        (copy,) = build_app(request, SILENT).copies
        return folder, copy

    return workshop.once("direct", (), make)


@pytest.mark.parametrize(
    ("words", "is_direct", "is_interposed"),
    [
        ("./main", True, False),
        ("./later", True, False),
        ("./opener llibown.so", True, False),
        ("./opener llibown.so l./libown.so", True, False),
        ("./opener llibown.so glibinterposer.so llibown.so", True, False),
        ("LD_PRELOAD=./libweak.so ./main", True, False),
        ("./opener llibinterposer.so llibown.so", False, False),
        ("LD_AUDIT=./libaudit.so ./main", False, False),
        ("LD_PRELOAD=./libinterposer.so ./main", False, True),
        ("LD_PRELOAD=./liboldhash.so ./main", False, True),
        ("./defines", False, True),
        ("./earlier", False, True),
        ("./filtered", False, True),
        ("./opener glibinterposer.so llibown.so", False, True),
        ("./opener llibown.so c glibinterposer.so llibown.so", False, True),
        ("./opener mlibinterposer.so mlibown.so", False, True),
    ],
)
def test_calls_are_direct_only_where_nothing_can_interpose(place, words, is_direct, is_interposed):
    folder, copy = place
    variables = [word for word in words.split() if "=" in word]
    program = words.split()[len(variables) :]
    before, after = (tool("env", *variables, *run, *program, cwd=folder).split() for run in ([], ["out/run"]))
    assert (before[0] == str(INTERPOSED)) == is_interposed
    assert is_interposed or int(before[1]) > 0
    assert after[:2] == [before[0], "0"]
    assert set(after[2:]) == {Path(copy.direct if is_direct else copy.copy).name}


def test_a_stock_file_that_dlmopen_has_opened_by_its_path_is_left_alone(place):
    folder, _ = place
    program = "./opener", "llibown.so", "l./libown.so", "m./libown.so"
    before, after = (tool("env", *run, *program, cwd=folder).split() for run in ([], ["out/run"]))
    assert after[0] == before[0]


def test_no_call_in_the_direct_copy_goes_through_a_global_export_s_slot(place):
    def through_slots(path):
        code = tool("objdump", "-d", folder / "out" / path)
        code = re.sub(r"(?s)Disassembly of section \.plt.*?(?=Disassembly of section \.text)", "", code)
        slots = re.findall(r"0*(\w+) .*JUMP_SLO.* (?:shallow|deep|jump) ", tool("readelf", "-rW", folder / "libown.so"))
        return re.findall(rf"<(?:shallow|deep|jump)@plt>|jmp +\*.*# (?:{'|'.join(slots)}) ", code)

    folder, copy = place
    assert len(through_slots(copy.copy)) == 3
    assert through_slots(copy.direct) == []


def test_without_the_direct_copy_the_ordinary_one_runs_and_status_says_so(place, command, tmp_path):
    folder, copy = place
    tool("cp", "-a", folder / "out", tmp_path / "out")
    (tmp_path / "out" / copy.direct).unlink()
    assert tool(tmp_path / "out/run", folder / "main").split()[1:3] == ["0", "libown.so"]
    assert "missing or damaged" in command("status", tmp_path / "out", code=1)


def test_status_and_the_pack_know_the_direct_copy(place, command):
    folder, copy = place
    with waiting(folder / "out/run", folder / "main", "w") as process:
        assert copy.direct in Path(f"/proc/{process.pid}/maps").read_text()
        assert "copy" not in command("status", folder / "out", "--pid", process.pid).replace("copies", "")
    Path("key").write_bytes(bytes((0x81 + 3 * n) % 256 for n in range(32)))
    search = "search", "--secret-file", "key", "--report", "search.json"
    command(*search, "--", folder / "out/run", folder / "main", code=1)  # the program keeps its own key
    assert copy.direct_sha256 in [file["sha256"] for file in json.loads(Path("search.json").read_text())["files"]]
    command("evidence", folder / "out", "search.json", "-o", "pack.json", "-o", "pack.html", code=1)
    assert {"sha256": copy.direct_sha256} in [
        each["digest"] for each in json.loads(Path("pack.json").read_text())["subject"]
    ]
    page = Path("pack.html").read_text()
    assert "had loaded the direct copy of the hardened file" in page and "No searched process" not in page


def test_the_direct_copy_is_verified_and_audited(place):
    folder, copy = place
    direct = folder / "out" / copy.direct
    result = verify(folder / "libown.so", direct)
    assert result.hardened.sha256 == copy.direct_sha256 and "3 direct calls" in "".join(result.notes)
    assert audit(folder / "libown.so", [folder / "main"]).verdict == "residue"
    assert audit(direct, [folder / "main"]).verdict == "clean"


@pytest.mark.parametrize("fault", ["target", "unlisted", "list"])
def test_verify_refuses_a_wrong_direct_copy(place, tmp_path, fault):
    folder, copy = place
    content, differences = split_differences((folder / "out" / copy.direct).read_bytes())
    ordinary, first = other_form(content, differences), differences[0]
    assert ordinary == (folder / "out" / copy.copy).read_bytes()
    if fault == "target":
        differences[0] = first._replace(mask=first.mask[:2] + bytes([first.mask[2] ^ 1]) + first.mask[3:])
    listed = encode_differences(differences[1:] if fault == "unlisted" else differences)
    (tmp_path / "wrong.so").write_bytes(other_form(ordinary, differences) + (listed[1:] if fault == "list" else listed))
    with pytest.raises(InputError if fault == "list" else VerificationError):
        verify(folder / "libown.so", tmp_path / "wrong.so")


@pytest.mark.parametrize(("flag", "calls"), [("-Wl,-z,lazy", 2), ("-fno-plt", 3)])
def test_a_library_with_lazy_slots_or_without_a_plt_has_a_direct_copy_too(place, tmp_path, flag, calls):
    (stock, _), own = place, library(tmp_path, "own", OWN, flag, "-Wl,--no-as-needed")
    request = AppRequest(files=[str(stock / "opener")], folder=tmp_path / "out", adds=[str(own)], uses_cache=False)
    (copy,) = build_app(request, SILENT).copies
    assert f"{calls} direct calls" in "".join(verify(own, tmp_path / "out" / copy.direct).notes)
    for first, used in (([], copy.direct), ([f"g{stock}/libinterposer.so"], copy.copy)):
        before, after = (
            tool(*run, stock / "opener", *first, f"l{own}").split() for run in ([], [tmp_path / "out/run"])
        )
        assert (before[0] == str(INTERPOSED)) if first else int(before[1]) > 0
        assert (after[:2], set(after[2:])) == ([before[0], "0"], {Path(used).name})
