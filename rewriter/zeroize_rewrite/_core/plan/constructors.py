"""Finds the constructors and destructors that are entry points: all but those of the C run-time's start files."""

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT
from zeroize_analysis.facts import RED_ZONE, Function, Program
from zeroize_analysis.program.graph import callees_first

# All that crti.o and crtbegin.o call, in gcc's and in LLVM's.
_START_FILE_NAMES = """
    __gmon_start__ _ITM_registerTMCloneTable _ITM_deregisterTMCloneTable _Jv_RegisterClasses __cxa_finalize
    __register_frame_info __deregister_frame_info"""
_START_FILE_IMPORTS = frozenset(_START_FILE_NAMES.split())
_LARGEST_FRAME = RED_ZONE + 48  # of such a function, which saves a few registers
_EMPTY = 12  # bytes of `_fini` before its `ret`: `endbr64`, and two changes to rsp


def loader_functions(image: Image, program: Program) -> frozenset[int]:
    found = {image.tags.get(DT.INIT), image.tags.get(DT.FINI)}
    for array, size in ((DT.INIT_ARRAY, DT.INIT_ARRAYSZ), (DT.FINI_ARRAY, DT.FINI_ARRAYSZ)):
        start = image.tags.get(array, 0)
        found.update(map(image.pointer_at, range(start, start + image.tags.get(size, 0), 8)))
    return frozenset(address for address in program.functions if address in found)


def has_work_of_its_own(image: Image, program: Program, address: int) -> bool:
    function = program.functions[address]
    reached = [program.functions[at] for at in callees_first([address], lambda at: program.functions[at].callees)]
    if not all(map(_may_be_from_start_file, reached)):
        return True
    is_tagged = address in (image.tags.get(DT.INIT), image.tags.get(DT.FINI))
    is_empty = is_tagged and not function.calls and all(0 <= at - address <= _EMPTY for at in function.returns_at)
    return not (is_empty or function.is_constant or any(call.imports for each in reached for call in each.calls))


def _may_be_from_start_file(function: Function) -> bool:
    stays = all(not call.is_open and _START_FILE_IMPORTS.issuperset(call.imports) for call in function.calls)
    return stays and not function.lost and not function.marked_writes and function.depth.fixed <= _LARGEST_FRAME
