"""Other people's test programs, linked to the stock library with no run path, so that any copy can be loaded."""

from collections.abc import Callable
from pathlib import Path

from tools.cache import cached, fingerprint, run
from tools.libraries import LibrarySet


def programs(name: str, stock: LibrarySet, build: Callable[[Path], None]) -> list[Path]:
    """The executables that `build` leaves in bin/ under the folder that it is given."""

    def fill(folder: Path) -> None:
        (folder / "bin").mkdir()
        build(folder)

    return sorted((cached(f"build/{name}-{fingerprint(stock.files)}", fill) / "bin").iterdir())


def include_flags(stock: LibrarySet) -> list[str]:
    return [f"-I{stock.root / folder}" for folder in ("include", "usr/include", "usr/include/x86_64-linux-gnu")]


def compile_objects(stock: LibrarySet, folder: Path, sources: list[Path], *flags: str) -> list[Path]:
    run("cc", "-c", "-w", *flags, *include_flags(stock), *sources, cwd=folder)
    return [folder / f"{source.stem}.o" for source in sources]


def link(stock: LibrarySet, folder: Path, source: Path, *arguments: str | Path) -> None:
    search = [f"-L{path}" for path in stock.search_path]
    output = folder / "bin" / source.stem
    run("cc", "-w", "-pthread", "-o", output, source, *arguments, *include_flags(stock), *search, *stock.files, "-lm")
