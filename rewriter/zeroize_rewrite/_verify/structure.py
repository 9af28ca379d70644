"""The hardened file is the stock one, apart from what its note accounts for."""

import hashlib

from zeroize_analysis.elf.image import DT, EXECUTE, IFUNC, WRITE, Image, R
from zeroize_patches.x86_64.abi import FUNCTION_ALIGNMENT

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._inputs.manifest import Manifest, code_digest
from zeroize_rewrite._plan.loading import LOAD, UNLOAD

from .breach import BreachError


def check_origin(stock: Image, manifest: Manifest) -> None:
    if hashlib.sha256(stock.data).hexdigest() != manifest.stock_sha256:
        raise InputError(f"the hardened library was made from another file, with SHA-256 {manifest.stock_sha256}")


def check_structure(stock: Image, hardened: Image, manifest: Manifest) -> None:
    check_origin(stock, manifest)
    if code_digest(hardened, stock.code_ranges, {}) != manifest.code_sha256:
        raise BreachError("the library's code has changed since it was hardened")
    if any(load.flags & WRITE and load.flags & EXECUTE for load in hardened.loads if load.address >= manifest.code):
        raise BreachError("a segment is both writable and executable")
    if len(hardened.tag_strings(DT.NEEDED)) > len(stock.tag_strings(DT.NEEDED)):
        raise BreachError("it needs a library that the stock one does not")
    stand_for = manifest.stand_ins
    wrapped = {entry.real for _, entry in manifest.entries}

    def check(what: str, old: int | None, new: int | None, must_move: bool = True) -> None:
        if (
            new is None
            or (new in stand_for and new % FUNCTION_ALIGNMENT)
            or stand_for.get(new, new) != old
            or (must_move and new in wrapped)
        ):
            raise BreachError(f"{what} does not lead where it should")

    exports = {symbol.full_name: symbol.value for _, symbol in hardened.exports}
    for _, symbol in stock.exports:
        check(f"the export {symbol.full_name}", symbol.value, exports.get(symbol.full_name), symbol.type != IFUNC)
    hookable = {stock.tags.get(array) for single, array in (LOAD, UNLOAD) if single not in stock.tags}
    for cell, relocation in stock.relocations.items():
        if relocation.type == R.RELATIVE and cell not in hookable:
            check(f"the pointer at {cell:#x}", relocation.addend, hardened.pointer_at(cell))
