"""Whether a folder's copies are still those of the installed libraries, and whether a process has loaded them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from zeroize_rewrite._batch.allocators import Allocators, allocators_in
from zeroize_rewrite._batch.cache import file_digest
from zeroize_rewrite._batch.heap_wipe import WIPE
from zeroize_rewrite._batch.status import Children, MappedCode, Status, children_of, process_code
from zeroize_rewrite._batch.survey import can_be_replaced, crypto_in, is_hardened
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._reports.app import AppRecord, LibraryCopy, read_record
from zeroize_rewrite._reports.envelope import read_report
from zeroize_rewrite._reports.model import Report
from zeroize_rewrite._reports.text import printable_path, some
from zeroize_rewrite._system.dependencies import load_orders
from zeroize_rewrite._system.linking import LinkedFile, read_linking

from .folder import COPIES, RUN, UNFINISHED, is_copy_of
from .running import folder_of
from .survey import candidates, heap_gap


def folder_status(folder: Path, pid: int | None) -> Status:
    record = read_record(folder)
    folder, files, gaps = folder.resolve(), len(record.copies), len(record.gaps)
    if os.path.lexists(folder / UNFINISHED):
        return Status(files=files, is_interrupted=True)
    mapped = [] if pid is None else process_code(pid)
    stale = [problem for each in record.copies if (problem := _copy_problem(folder, each))]
    needed = RUN, *record.modules
    stale += [f"{name} is missing from the folder" for name in needed if not os.path.isfile(folder / name)]
    children = Children({}, []) if pid is None else children_of(pid)
    in_process = _stock_files(mapped)
    in_children = _stock_files(code for its_code in children.code.values() for code in its_code)
    orders = load_orders(_read_all([*map(Path, record.files)]), record.library_path, "")
    installed = [file for order in orders for file in order.files]
    stale += _changed_dependencies(folder, record, installed)
    # An update can bring an allocator into a file that has no copy.
    allocators = allocators_in(installed)
    notes = [gap for gap in allocators.gaps(copied=[each.stock for each in record.copies]) if gap not in record.gaps]
    stale += _new_crypto(record, allocators, [*candidates(orders), *filter(can_be_replaced, in_process + in_children)])
    if pid is None:
        return Status(files=files, gaps=gaps, stale=stale, notes=notes)
    loaded = [each for each in record.copies if _has_same_copy(each, mapped)]
    # The order of the maps is not the loader's, so the C library is put last, where the loader has it.
    gap = heap_gap(sorted(in_process, key=lambda file: not (file.is_program or can_be_replaced(file))))
    notes += [gap] if gap else []
    problems = list(_process_problems(record, mapped, children))
    return Status(files=files, gaps=gaps, stale=stale, unprotected=problems, loaded=len(loaded), notes=notes)


def _copy_problem(folder: Path, copy: LibraryCopy) -> str | None:
    digest = file_digest(copy.stock) if os.path.isfile(copy.stock) else None
    if digest is None:
        return f"{copy.stock} is gone, or cannot be read"
    if digest != copy.stock_sha256:
        return f"{copy.stock} has changed since it was hardened, and is used as it is"
    if any(file_digest(folder / path) != sha256 for path, sha256 in (*copy.forms.items(), (copy.kept, digest))):
        return f"the copy of {copy.stock} is missing or damaged"
    return None


def _changed_dependencies(folder: Path, record: AppRecord, installed: list[LinkedFile]) -> Iterator[str]:
    """A copy wipes as deep as its dependencies went when they were analysed. A later version may go deeper."""
    users = defaultdict[tuple[str, str], list[str]](list)
    for each in record.copies:
        try:
            report, _ = read_report(folder / each.report, [Report], "")
        except InputError:
            yield f"the report on {each.stock} is missing or damaged, so its dependencies cannot be checked"
            continue
        for dependency in report.dependencies.items():
            users[dependency].append(Path(each.stock).name)
    # A report cannot spell a path that is not UTF-8.
    paths = {printable_path(file.path): file.path for file in installed}
    for (name, analysed), names in users.items():
        path = paths.get(name, Path(name))
        if (digest := file_digest(path) if os.path.isfile(path) else None) != analysed:
            change = "has changed" if digest else "is gone, or cannot be read"
            yield f"{name} {change}, and was analysed to harden {some(names)}"


def _stock_files(mapped: Iterable[MappedCode]) -> list[LinkedFile]:
    paths = dict.fromkeys(code.path for code in mapped if not code.is_replaced)
    return _read_all([path for path in paths if not folder_of(path)])


def _read_all(paths: list[Path]) -> list[LinkedFile]:
    files = []
    for path in paths:
        with suppress(InputError):
            files.append(read_linking(path))
    return files


def _new_crypto(record: AppRecord, allocators: Allocators, files: list[LinkedFile]) -> Iterator[str]:
    """An update can bring a library under a new name, or in a place that the loader searches earlier."""
    known = [path for path in (*(each.stock for each in record.copies), *record.left_stock) if os.path.exists(path)]
    for path, file in {file.path.resolve(): file for file in files}.items():
        if any(map(path.samefile, known)):
            continue
        if (reason := crypto_in(file) or allocators.reason_to_copy(str(file.path))) and not is_hardened(path):
            yield f"{path} has {reason}, and has no copy; if it is opened at run time, name it to `app` or give --pid"


def _has_same_copy(copy: LibraryCopy, mapped: list[MappedCode]) -> bool:
    """A copy's tree is named after its bytes, so the path fits even if `app` has written it again since."""
    return any(str(code.path).endswith(f"/{path}") for code in mapped for path in copy.forms)


def _process_problems(record: AppRecord, mapped: list[MappedCode], children: Children) -> Iterator[str]:
    for subject, its_code in {"it": mapped, **children.code}.items():
        if not any(code.path.name == WIPE for code in its_code):
            yield f"{subject} has not loaded the heap wipe"
        yield from (f"{subject} has loaded {file}" for file in _wrong_files(record, its_code))
    # A child may well be another program, which needs no copy.
    has_copy = any(_has_same_copy(each, mapped) for each in record.copies)
    if record.copies and not has_copy and not any(_wrong_files(record, mapped)):
        yield "it has loaded none of the copies"
    yield from children.unread


def _wrong_files(record: AppRecord, mapped: list[MappedCode]) -> Iterator[str]:
    """Names what a process has loaded in place of the folder's copies."""
    for each in record.copies:
        stock, real = Path(each.stock), Path(each.stock).resolve()
        for code in mapped:
            # After an update, the file that the process still has is deleted, and bears the old version's number.
            is_older = code.is_replaced and code.path.parent == stock.parent and code.path.name.startswith(stock.name)
            if code.path == real or is_older:
                yield f"the stock {code.path}"
            elif COPIES in code.path.parts and is_copy_of(code.path, stock.name) and not _has_same_copy(each, mapped):
                yield f"another copy of {stock.name}, {code.path}"
