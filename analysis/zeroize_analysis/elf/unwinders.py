"""Recognises a copy of an unwinder that the added code cannot steer, since it has no symbols and is not libgcc's."""

from .image import Image

_LLVM_MESSAGE = b"libunwind: "  # each of its fatal messages starts so
# libunwind blocks signals around its search of the loaded files, and asks the kernel before it reads an address.
_LIBUNWIND_IMPORTS = frozenset(("dl_iterate_phdr", "sigfillset", "mincore"))


def may_hide_unwinder(content: bytes, imports: frozenset[str]) -> bool:
    """A quick test, for a file that has not been read as an image."""
    return imports >= _LIBUNWIND_IMPORTS or _LLVM_MESSAGE in content


def hides_unwinder(image: Image) -> bool:
    names = {symbol.name for symbol in image.symbols}
    if "_Unwind_RaiseException" in names:
        return False
    return _LLVM_MESSAGE in image.data or (names >= _LIBUNWIND_IMPORTS and "_Unwind_Resume" not in names)
