"""What an app's folder and a container image both need to know of the module that wipes freed memory."""

from zeroize_analysis.elf.structures import DT, DYNAMIC, HEADER, PT, SEGMENT, Segment

from .settings import Settings, with_settings

WIPE = "zeroize-wipe.so"
PROCESS_WIDE = "zeroize_rewrite_wipes_heap"  # the export by which the module is known
# All four must come from one file, the allocator, or its blocks cannot be measured and moved.
ALLOCATOR = ("free", "malloc", "realloc", "malloc_usable_size")
_DT_DEBUG = 21  # a loader passes it over in a library


def wipe_module(needs_libpthread: bool = True, settings: Settings | None = None) -> bytes:
    """Before glibc 2.34 a program may lack libpthread, and would take the module's pthread_create for a sign of it.

    The compiled module has that library's name as its soname, and here the tag is changed.
    """
    module = bytearray(with_settings("process", settings or Settings([])))
    *_, table_at, _, _, _, _, count, _, _, _ = HEADER.unpack_from(module)
    segments = (Segment(*SEGMENT.unpack_from(module, table_at + n * SEGMENT.size)) for n in range(count))
    dynamic = next(segment for segment in segments if segment.type == PT.DYNAMIC)
    for at in range(dynamic.offset, dynamic.offset + dynamic.size, DYNAMIC.size):
        tag, name = DYNAMIC.unpack_from(module, at)
        if tag == DT.SONAME:
            DYNAMIC.pack_into(module, at, DT.NEEDED if needs_libpthread else _DT_DEBUG, name)
    return bytes(module)
