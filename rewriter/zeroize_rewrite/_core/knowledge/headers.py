"""Prototypes from C and C++ headers."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from zeroize_rewrite._errors import InputError

from .classifier import SSE_BYTES, classify
from .compiler_headers import write_resource_directory
from .prototype import Prototype, superset

CXX_SUFFIXES = (".hh", ".hpp", ".hxx", ".h++", ".H", ".cc", ".cpp", ".cxx")
C = ("-xc", "-std=gnu17")  # the last C in which `f()` does not promise that there are no arguments
CXX = ("-xc++", "-std=gnu++20", "-fno-access-control")
# A header does not say which registers its library was built for. The user can, with the compiler's own macros.
VECTOR_BYTES_BY_MACRO = {"__AVX__": 32, "__AVX2__": 32, "__AVX512F__": 64}


def read_headers(
    headers: Sequence[Path],
    include_dirs: Sequence[Path],
    defines: Sequence[str],
    compiler_options: Sequence[str] = (),
    is_wanted: Callable[[str, str], bool] = lambda name, file: True,
) -> dict[str, Prototype]:
    """The functions that the headers declare, by linker name. They are included in order into one unit."""
    if not headers:
        return {}
    from .declarations import signatures  # loads libclang

    vector_bytes = max(
        (VECTOR_BYTES_BY_MACRO.get(define.partition("=")[0], SSE_BYTES) for define in defines), default=SSE_BYTES
    )
    prototypes: dict[str, Prototype] = {}
    unsettled = set()
    try:
        unit = _parse(headers, [*compiler_options, *_arguments(headers, include_dirs, defines)])
        for name, file, signature in signatures(unit, is_wanted):
            prototype = classify(signature, f"header {Path(file).name}", vector_bytes) if signature else None
            if prototype is None:
                unsettled.add(name)
            else:
                prototypes[name] = superset(prototypes.get(name, prototype), prototype)
    except UnicodeError:
        raise InputError(f"cannot read header {str(headers[0])!r}: a name or path is not UTF-8") from None
    except RecursionError:
        raise InputError(f"cannot read header {str(headers[0])!r}: its types are nested too deeply") from None
    return {name: prototype for name, prototype in prototypes.items() if name not in unsettled}


def _arguments(headers: Sequence[Path], include_dirs: Sequence[Path], defines: Sequence[str]) -> list[str]:
    arguments = ["--target=x86_64-linux-gnu", "-w", "-fno-builtin", "-ferror-limit=100"]
    for header in headers:
        if not os.path.isfile(header):
            raise InputError(f"header {str(header)!r} is not a file")
        arguments += ["-include", str(header.absolute())]
    for directory in include_dirs:
        if not os.path.isdir(directory):
            raise InputError(f"-I {str(directory)!r} is not a directory")
        arguments += ["-I", str(directory.absolute())]
    for define in defines:
        arguments += ["-D", define]
    return arguments


def _parse(headers: Sequence[Path], arguments: Sequence[str]) -> Any:
    from .declarations import uninstantiated

    failures = []
    with tempfile.TemporaryDirectory() as resources:
        write_resource_directory(Path(resources))
        # Many C++ headers end in .h too.
        for language in [CXX] if any(header.suffix in CXX_SUFFIXES for header in headers) else [C, CXX]:
            options = [*language, f"-resource-dir={resources}", *arguments]
            unit, errors = _parse_unit(options, "")
            # After an error clang carries on with `int` in place of the type, so no part of the unit is believed.
            if errors:
                failures.append(errors)
                continue
            # A declaration alone does not instantiate `std::pair<int, int>`, but asking for its size does.
            if language is CXX and (wanted := uninstantiated(unit)):
                completed, errors = _parse_unit(options, "".join(f"static_assert(sizeof({name}));" for name in wanted))
                return unit if errors else completed
            return unit
    raise InputError(f"{min(failures, key=len)[0]}; give the -I, -D and earlier --header options that it needs")


def _parse_unit(options: Sequence[str], text: str) -> tuple[Any, list[str]]:
    from clang.cindex import Diagnostic, Index, TranslationUnit, TranslationUnitLoadError

    try:
        unit = Index.create().parse("unit", options, [("unit", text)], TranslationUnit.PARSE_SKIP_FUNCTION_BODIES)
    except TranslationUnitLoadError:
        raise InputError("libclang could not read the headers; check the --header and -D options") from None
    return unit, [_describe(found) for found in unit.diagnostics if found.severity >= Diagnostic.Error]


def _describe(diagnostic: Any) -> str:
    """Call this while the diagnostic's unit is alive: the bindings do not keep it so."""
    location = diagnostic.location
    place = f"{location.file.name!r}, line {location.line}" if location.file else "options"
    cause = "".join(character if character.isprintable() else "?" for character in diagnostic.spelling)
    return f"header {place}: {cause}"
