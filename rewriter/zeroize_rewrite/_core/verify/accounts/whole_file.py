"""The hardened file is the stock one, apart from what its manifest accounts for."""

import hashlib
import struct
from itertools import pairwise

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import IFUNC, PT, SEGMENT, SHT, R
from zeroize_analysis.errors import CorruptError
from zeroize_patches.x86_64.abi import FUNCTION_ALIGNMENT

from zeroize_rewrite._core.manifest import Manifest, changes_digest, code_digest, manifest_note
from zeroize_rewrite._core.manifest.model import Change
from zeroize_rewrite._core.patch.sections import ALLOCATED
from zeroize_rewrite._core.plan.loading import LOAD, UNLOAD, is_hooked_by_tag
from zeroize_rewrite._core.verify.breach import BreachError
from zeroize_rewrite._errors import InputError

from .bound_slots import check_member_slots, check_own_slots
from .branches import check_branches
from .callback_sites import check_callback_sites
from .copies import check_copies
from .headers import check_headers, table_address
from .ledger import Ledger
from .loader_tables import LoaderTables
from .switches import check_switches


def check_origin(stock: Image, manifest: Manifest) -> None:
    if hashlib.sha256(stock.data).hexdigest() != manifest.stock_sha256:
        raise InputError(f"the hardened library was made from another file, with SHA-256 {manifest.stock_sha256}")


def account_for_bytes(stock: Image, hardened: Image, manifest: Manifest) -> None:
    check_origin(stock, manifest)
    try:
        _account(stock, hardened, manifest)
    except CorruptError as error:
        raise BreachError(str(error)) from None


def _account(stock: Image, hardened: Image, manifest: Manifest) -> None:
    ledger = Ledger(stock, hardened)
    check_headers(stock, hardened, manifest, ledger)
    tables = LoaderTables(stock, hardened, manifest)
    changes = [*tables.check(ledger), *_pointers(stock, hardened, manifest, ledger)]
    _check_exports_moved(stock, hardened, manifest)
    if not manifest.added.code_sha256:  # in format 1, only the digest of the library's own code can be checked
        for start, end in (*stock.code_ranges, (manifest.code, hardened.end)):
            ledger.explain(start, end - start)
    else:
        check_switches(stock, hardened, manifest, ledger)
        check_callback_sites(stock, hardened, manifest, ledger)
        changes += check_branches(stock, hardened, manifest, ledger)
        if changes_digest(changes) != manifest.added.changes_sha256:
            raise BreachError("its branches, pointers and exports are not those that the manifest lists")
        check_copies(stock, hardened, manifest)
        check_own_slots(stock, hardened, manifest)
        check_member_slots(stock, hardened, manifest)
        _check_added(hardened, manifest, ledger)
    _check_places(stock, hardened, tables)
    if code_digest(hardened, stock.code_ranges, {}) != manifest.code_sha256:
        raise BreachError("the library's code has changed since it was hardened")
    for address, size in _disused(stock, tables):
        ledger.may_be_blank(address, size)
    ledger.close()


def _redirected(manifest: Manifest) -> tuple[dict[int, int], set[int]]:
    """What pointers may lead to instead, and the functions whose pointers must. A partial boundary changes none."""
    return (
        ({}, set()) if manifest.partial else (manifest.wrapped_functions, {entry.real for _, entry in manifest.entries})
    )


def _leads_right(old: int, new: int | None, wrapped_functions: dict[int, int], wrapped: set[int]) -> bool:
    if new in wrapped_functions:
        return wrapped_functions[new] == old and not new % FUNCTION_ALIGNMENT
    return new == old and old not in wrapped


def _check_exports_moved(stock: Image, hardened: Image, manifest: Manifest) -> None:
    wrapped_functions, wrapped = _redirected(manifest)
    exports = {symbol.full_name: symbol.value for _, symbol in hardened.exports}
    for _, symbol in stock.exports:
        # An IFUNC's export names its resolver, and what that returns is a taken address.
        must_move = set() if symbol.type == IFUNC else wrapped
        if not _leads_right(symbol.value, exports.get(symbol.full_name), wrapped_functions, must_move):
            raise BreachError(f"the export {symbol.full_name} does not lead where it should")


def _pointers(stock: Image, hardened: Image, manifest: Manifest, ledger: Ledger) -> list[Change]:
    wrapped_functions, wrapped = _redirected(manifest)
    hookable = {
        stock.tags.get(array) for single, array in (LOAD, UNLOAD) if not is_hooked_by_tag(stock, (single, array))
    }
    changes = []
    for cell, relocation in stock.relocations.items():
        if relocation.type != R.RELATIVE:
            continue
        target = hardened.pointer_at(cell)
        is_hook = cell in hookable and target is not None and target >= manifest.code
        if target is None or not (is_hook or _leads_right(relocation.addend, target, wrapped_functions, wrapped)):
            raise BreachError(f"the pointer at {cell:#x} does not lead where it should")
        if target != relocation.addend:
            changes.append(Change("pointer", cell, (target,)))
            if hardened.rest(cell, 8) == struct.pack("<q", target):
                ledger.explain(cell, 8)
    return changes


def _check_added(hardened: Image, manifest: Manifest, ledger: Ledger) -> None:
    added, note, constants = manifest.added, manifest_note(hardened), hardened.loads[-1]
    if hashlib.sha256(hardened.read(manifest.code, added.code_size)).hexdigest() != added.code_sha256:
        raise BreachError("the added code has changed since the library was hardened")
    start = constants.address
    if table_address(hardened) == start:
        start += len(hardened.segments) * SEGMENT.size
    size = sum(added.unwind_index) - start
    if hashlib.sha256(hardened.read(start, size)).hexdigest() != added.constants_sha256:
        raise BreachError("the added unwind tables have changed since the library was hardened")
    ledger.explain(manifest.code, added.code_size)
    ledger.explain(start, size)
    ledger.explain(note.address, note.size)  # xz has checksums of its own


def _check_places(stock: Image, hardened: Image, tables: LoaderTables) -> None:
    """Their bytes count as explained, so they must not lie on anything that the stock file uses."""
    index, note = stock.segment(PT.EH_FRAME), manifest_note(hardened)
    spare = range(index.address, index.address + index.size + 1) if index else range(0)
    pieces = [(table.address, table.size) for table in tables.new.all if table.address in spare[:-1]]
    pieces += [(note.address, note.size)] if note.address < stock.end else []
    if not all(address in spare and address + size in spare for address, size in pieces):
        raise BreachError("its manifest or one of the loader's tables lies on the stock file's own bytes")


def _disused(stock: Image, tables: LoaderTables) -> list[tuple[int, int]]:
    """The places that the stock file's tables have left, and the padding between its sections."""
    pieces = [(table.address, table.size) for table in tables.old.all]
    pieces += [(index.address, index.size) for index in stock.segments if index.type == PT.EH_FRAME]
    pieces.append((table_address(stock), len(stock.segments) * SEGMENT.size))
    if not stock.sections:
        return pieces
    sections = [(s.address, s.size) for s in stock.sections if s.flags & ALLOCATED and s.type != SHT.NOBITS]
    ends = [(load.address + load.file_size, 0) for load in stock.loads]
    gaps = pairwise(sorted({*pieces, *sections, *ends}))
    return pieces + [(sum(before), after - sum(before)) for before, (after, _) in gaps if after > sum(before)]
