"""The place of a library's own unwind index, which nothing reads once the merged index has replaced it."""

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import PT, READ, align_up
from zeroize_analysis.x86_64.scan import scan_address_loads


class SpareRoom:
    def __init__(self, image: Image) -> None:
        self._next, self._end = _reusable(image)

    def take(self, size: int, align: int) -> int | None:
        address = align_up(self._next, align)
        if address + size > self._end or not size:
            return None
        self._next = address + size
        return address


def _reusable(image: Image) -> tuple[int, int]:
    """Under `run` a program keeps its stock headers, and `strip` would cut an index off the end of its segment."""
    index = image.segment(PT.EH_FRAME)
    if index is None or image.is_program or not (load := image.load_at(index.address)) or load.flags != READ:
        return 0, 0
    start, end = index.address, index.address + index.size
    is_one_section = any((each.address, each.size) == (start, index.size) for each in image.sections)
    if not is_one_section or end >= load.address + load.file_size:
        return 0, 0
    # A private unwinder may find the index by the linker's symbol for it.
    referred_to = {*scan_address_loads(image).values(), *(each.addend for each in image.relocations.values())}
    return (0, 0) if start in referred_to else (start, end)
