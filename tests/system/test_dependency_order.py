"""However a file is hardened, the dependency that is analysed is the one that the real loader takes."""

import json
import os
import re
from pathlib import Path

import pytest
from support import packing
from support.building import tool
from support.packing import binaries, command, read_report
from support.process_memory import waiting
from zeroize_analysis.elf.image import Image
from zeroize_rewrite._core.plan.allowances import Allowances
from zeroize_rewrite._system.system_loader import LOADER, MUSL_LOADER

__all__ = ["binaries", "command"]
RPATH, RUNPATH = "-Wl,--disable-new-dtags,-rpath,", "-Wl,--enable-new-dtags,-rpath,"
HELPER = "int helper(void) { volatile char frame[%d]; frame[0] = 0; return frame[0]; }"
NAME = "libhelper.so"


@pytest.fixture
def place(command, binaries):
    """Puts a helper into each folder, and gives a module in site/ that needs it."""

    def place(folders, *flags, compiler="gcc"):
        for folder, size in folders.items():
            Path(folder).mkdir(parents=True, exist_ok=True)
            helper = binaries.library(soname=NAME, source=HELPER % size, compiler=compiler)
            packing.saved(f"{folder}/{NAME}", helper.read_bytes())
        Path("site").mkdir(exist_ok=True)
        module = binaries.library("-DHELPER", helper, *flags, compiler=compiler)
        return packing.saved("site/m.so", module.read_bytes()).absolute()

    return place


def loaders_choice(file, loader=LOADER):
    return Path(re.search(rf"{NAME} => (\S+)", tool(loader, "--list", file))[1]).resolve()


def helpers_in(dependencies):
    return [Path(path).resolve() for path in dependencies if path.endswith(NAME)]


def allowances_of(module, *others):
    return Allowances(module, Image(module.read_bytes()), [], others)


@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
@pytest.mark.parametrize("library_path", ["", "chosen"])
@pytest.mark.parametrize("flag", [RPATH + "$ORIGIN/own", RUNPATH + "$ORIGIN/own", RUNPATH + "${ORIGIN}/newer"])
def test_the_order_of_search(place, monkeypatch, flag, library_path, compiler):
    folders = "chosen", "site", "site/own", "site/newer", "site/newer/glibc-hwcaps/x86-64-v2"
    module = place(dict.fromkeys(folders, 16), flag, compiler=compiler)
    monkeypatch.setenv("LD_LIBRARY_PATH", library_path)
    expected = loaders_choice(module, LOADER if compiler == "gcc" else MUSL_LOADER)
    assert helpers_in(allowances_of(module).dependencies) == [expected]


def test_a_file_with_a_version_is_not_taken_for_the_name_without(place, monkeypatch):
    module = place({"first": 16, "second": 3000})
    os.rename(f"first/{NAME}", f"first/{NAME}.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", "first:second")
    assert helpers_in(allowances_of(module).dependencies) == [loaders_choice(module)]


def test_a_dependency_that_is_named_by_its_path(place):
    module = place({"site": 16, "far": 3000})
    tool("patchelf", "--replace-needed", NAME, f"$ORIGIN/../far/{NAME}", module)
    assert helpers_in(allowances_of(module).dependencies) == [Path("far", NAME).absolute()]


def test_a_library_beside_the_file_serves_if_no_search_path_has_the_name(place):
    assert allowances_of(place({"site": 3000})).of("helper") > 2800


@pytest.mark.parametrize("sizes", [(16, 3000), (3000, 16)])
def test_the_deeper_counts_if_another_file_of_the_command_may_be_loaded_instead(place, sizes):
    module = place(dict(zip(("site/own", "named"), sizes, strict=True)), RUNPATH + "$ORIGIN/own")
    allowances = allowances_of(module, Path("named", NAME))
    assert allowances.of("helper") > 2800 and len(helpers_in(allowances.dependencies)) == 2


@pytest.mark.parametrize("flag", [RPATH, RUNPATH])
@pytest.mark.parametrize("given", ["site/m.so", "site"])
def test_a_library_and_a_folder(place, command, monkeypatch, given, flag):
    module = place({"site/own": 16, "chosen": 3000}, flag + "$ORIGIN/own")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path("chosen").absolute()))
    command(given, "--dry-run", "--report", "report.json")
    report = read_report()["members"][0]["report"] if given == "site" else read_report()
    assert helpers_in(report["dependencies"]) == [loaders_choice(module)]


def helpers_of_app():
    (copy,) = json.loads(Path("out/app.json").read_text())["copies"]
    return helpers_in(read_report(Path("out", copy["report"]))["dependencies"])


def test_app_follows_the_rpath_of_the_program(place, command):
    module = place({"site": 16, "chosen": 3000})
    for program, folders in (("main", "$ORIGIN/chosen:$ORIGIN/site"), ("other", "$ORIGIN/site")):
        flags = "-Wl,--no-as-needed,-rpath-link,site", RPATH + folders
        tool("gcc", "-xc", "-", "-xnone", *flags, module, "-o", program, input="int main(void) {}")
    module.rename(module.with_name(packing.SONAME))
    command("app", "./main", "-o", "out")
    assert helpers_of_app() == [loaders_choice("./main")] == [Path("chosen", NAME).absolute()]
    assert f"but other loads {loaders_choice('./other')};" in command("app", "./main", "./other", "-o", "out", code=1)


def test_app_follows_the_library_path_of_a_process(place, command, binaries):
    module = place({"site/own": 16, "chosen": 3000}, RUNPATH + "$ORIGIN/own")
    with waiting(binaries.opener, module, env={"LD_LIBRARY_PATH": str(Path("chosen").absolute())}) as process:
        command("app", "--pid", process.pid, "-o", "out")
    assert helpers_of_app() == [Path("chosen", NAME).absolute()]
