"""How to make a program load a hardened copy. That depends on the kind of file."""

import re
import shlex
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from zeroize_analysis.elf.image import Image

_IN_PLACE = "put the copy in the stock file's place, under the same name, and keep the stock file elsewhere"
# The hash that auditwheel gives to a library that it packs into a wheel.
_PACKED_IN_A_WHEEL = re.compile(r"-[0-9a-f]{8}\.so")


def how_to_load(stock: Path, output: Path, image: Image) -> Iterator[str]:
    """Gives each method that works for this file. A library may be a plug-in too, as libp11-kit is."""
    if image.is_program:
        yield "run it in the stock program's place; `zeroize-rewrite app` also covers its libraries and its heap"
        return
    as_plug_in = _as_plug_in(stock, output.absolute(), image)
    has_version = re.search(r"\.so\.\d", image.soname or "")
    if as_plug_in:
        yield as_plug_in
    if not as_plug_in or (has_version and not _PACKED_IN_A_WHEEL.search(stock.name)):
        yield _as_dependency(Path(image.soname or stock.name).name, output.absolute())


def _as_plug_in(stock: Path, output: Path, image: Image) -> str | None:
    exports = [symbol.name for _, symbol in image.exports]
    imports = {symbol.name for symbol in image.symbols if not symbol.defined}

    def has(*globs: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in globs for name in exports)

    folder = shlex.quote(str(output.parent))
    renamed = "" if output.name == stock.name else f"name the copy {stock.name} and "
    if has("PyInit_*", "PyModExport_*"):
        return f"Python loads a module by its path, so {_IN_PLACE}"
    registers_with_node = imports & {"napi_module_register", "node_module_register"}
    if registers_with_node or stock.suffix == ".node" or has("napi_register_module_v*", "node_register_module_v*"):
        return f"Node loads an addon by its path, so {_IN_PLACE}"
    if has("JNI_OnLoad", "Java_*"):
        return (
            f"for System.loadLibrary, {renamed}start Java with -Djava.library.path={folder};"
            " if Java loads it by path or from a jar, replace that file"
        )
    if has("C_GetFunctionList", "C_GetInterface"):
        return f"give {output} as the PKCS#11 module in your program's settings or its p11-kit .module file"
    if has("OSSL_provider_init"):
        return f"set `module = {output}` in the provider's section of openssl.cnf"
    if has("bind_engine"):
        return f"set `dynamic_path = {output}` in the engine's section of openssl.cnf"
    if _PACKED_IN_A_WHEEL.search(stock.name):
        return f"a wheel finds its own libraries by RPATH, so {_IN_PLACE}"
    is_named_for_linking = (image.soname or stock.name).startswith(("lib", "ld-"))
    if not is_named_for_linking or has("pam_sm_*", "luaopen_*"):
        return f"a plug-in is loaded by its path, so point its host at {output}, or {_IN_PLACE}"
    return None


def _as_dependency(name: str, output: Path) -> str:
    steps = []
    if output.name != name:
        steps.append(f"name the copy {name}")
    folder = shlex.quote(str(output.parent))
    if re.search("[:;]", folder):  # LD_LIBRARY_PATH is split at these
        steps.append("move it to a FOLDER without : or ; in its path")
        folder = "FOLDER"
    return ", then ".join([*steps, f"run LD_LIBRARY_PATH={folder} your-program"])
