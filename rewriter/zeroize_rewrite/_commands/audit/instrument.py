"""Makes the copy of a library in which every pointer to an entry point leads to a probe, and the rest is guarded."""

from collections.abc import Collection

from zeroize_analysis.elf.file import ElfFile
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, DYNAMIC, EXECUTE, FUNC, IFUNC, PT, READ, SEGMENT, WRITE, R, Segment
from zeroize_analysis.errors import CorruptError
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.assembler import branch
from zeroize_patches.x86_64.audit import guard, layout, probes
from zeroize_patches.x86_64.linking import OWN_SLOT
from zeroize_patches.x86_64.wiping.inner_frames import HAND_OVER_PADDING

from zeroize_rewrite._core.patch.editor import Editor
from zeroize_rewrite._core.patch.redirect import jump_away, redirect_functions, repoint
from zeroize_rewrite._core.patch.sections import Name
from zeroize_rewrite._core.plan.loading import can_import
from zeroize_rewrite._errors import InputError

from .breakpoints import INT3
from .interception import GuardedCopy
from .watched import WatchedLibrary

_PROT_READ, _PROT_WRITE = 1, 2
_CALL_BYTES, _BRANCH_TARGET_BYTES = 5, 4
_ARRAYS = {DT.INIT_ARRAY: DT.INIT_ARRAYSZ, DT.FINI_ARRAY: DT.FINI_ARRAYSZ}


def instrument(
    library: WatchedLibrary, counters_path: bytes, saved_bytes: int, is_traced: bool
) -> tuple[bytes, GuardedCopy]:
    """Without a tracer to catch its faults, no code is guarded."""
    image, test = library.image, library.boundary_test
    if not can_import(image):
        raise InputError(f"{library.path}: it has no relocation table to add to, which an audit needs")
    targets = [each.target if test is None else _call_of_test(image, each.target, test) for each in library.watched]
    is_guarded = is_traced and test is None  # a part of a file shares its pages with the rest
    guarded = [s for s in image.loads if s.flags & EXECUTE and s.address != library.added_code] if is_guarded else []
    cells, resolvers = (_loader_cells(image, set(targets)), _exported_resolvers(image)) if guarded else ({}, {})
    tags = {tag: value for tag, value in image.dynamic if tag in (DT.INIT, DT.FINI)}
    pages = [_pages(image, segment) for segment in guarded]
    assembly = probes.assemble(targets, counters_path, tags.get(DT.INIT), saved_bytes, library.hand_over, test, pages)
    for function in sorted({*cells.values(), *resolvers.values(), *tags.values()}):
        assembly.add(guard.for_loader(function))

    editor = Editor(image, library.frames, assembly, layout.DATA_SIZE, ())
    sizes = {routine.name: routine.end - routine.start for routine in assembly.routines}
    labels = {target: probes.probe_label(target) for target in targets}
    destinations = {target: (editor.address(label), sizes[label]) for target, label in labels.items()}
    if test is None:
        redirect_functions(editor, library.address_loads, destinations)
    else:
        for call, (probe, _) in destinations.items():
            jump_away(editor, call, _CALL_BYTES, probe, "audit")
    if library.hand_over is not None:
        jump_away(editor, library.hand_over, HAND_OVER_PADDING, editor.address(probes.SEE_THROUGH), "audit")
    for row in library.own_slot_rows:  # the loader now fills the slot with the probe
        slot, trampoline, function = OWN_SLOT.unpack(image.read(row, OWN_SLOT.size))
        if trampoline in destinations:
            editor.edits.put(row, OWN_SLOT.pack(slot, destinations[trampoline][0], function), "audit")
    for cell, function in cells.items():
        repoint(editor, cell, editor.address(guard.loader_label(function)))
    for index, function in resolvers.items():
        editor.point_export(index, editor.address(guard.loader_label(function)), sizes[guard.loader_label(function)])
    _redirect_init_and_fini(editor)
    names = [Name(f"audit.{name}", editor.address(name), size) for name, size in sizes.items()]
    variables = layout.addresses(editor.data_address)
    content = _without_execution(editor.write(variables, None, names, ".audit"), guarded)
    return content, GuardedCopy(
        guarded=[range(segment.address, segment.address + segment.size) for segment in guarded],
        signature=counters_path + b"\0",
        signature_address=editor.address(probes.TALLY_PATH),
        signature_offset=content.rindex(counters_path + b"\0"),
        extent=(image.start, editor.data_address),
        watch=editor.address(probes.WATCH),
        resume=editor.address(guard.RESUME),
        probe_stubs={target: editor.address(probes.way_label(label)) for target, label in labels.items()},
        spare_stubs=[editor.address(probes.spare_label(number)) for number in range(layout.SPARE_PROBES)],
        spare_targets=variables["spare_target0"],
        threads=variables["threads"],
        unwatched_calls=variables["unwatched_calls"],
        first_bytes=_first_bytes(library, guarded),
        unwatchable=frozenset(library.unwatchable),
    )


def _call_of_test(image: Image, trampoline: int, test: int) -> int:
    """In a partial boundary no pointer leads to a trampoline, but every path through one starts with this call."""
    for at in (trampoline, trampoline + _BRANCH_TARGET_BYTES):
        if image.rest(at, _CALL_BYTES) == branch("call", at, test):
            return at
    raise CorruptError(f"the trampoline at {trampoline:#x} does not start by testing its caller")


def _pages(image: Image, segment: Segment) -> guard.GuardedPages:
    start = segment.address - segment.address % PAGE
    protection = _PROT_READ | _PROT_WRITE if segment.flags & WRITE else _PROT_READ
    return guard.GuardedPages(start - image.start, segment.address + segment.size - start, protection)


def _first_bytes(library: WatchedLibrary, guarded: Collection[Segment]) -> dict[int, bytes]:
    """Takes only addresses at which the file says that code starts, since constants lie among the code too."""
    image = library.image
    starts = {frame.start for frame in library.frames.all if frame.end > frame.start}
    starts |= {s.value for s in (*image.symbols, *image.local_symbols) if s.defined and s.type == FUNC and s.size}
    first = {at: image.rest(at, 1) for at in sorted(starts) if image.load_at(at) in guarded}
    return {at: byte for at, byte in first.items() if byte not in (b"", INT3)}


def _loader_cells(image: Image, watched: Collection[int]) -> dict[int, int]:
    """The pointers through which the loader calls the library, apart from those that lead to a probe."""
    arrays = [
        range(image.tags[at], image.tags[at] + image.tags[size]) for at, size in _ARRAYS.items() if size in image.tags
    ]
    cells = {}
    for cell, relocation in image.relocations.items():
        is_listed = relocation.type == R.RELATIVE and any(cell in array for array in arrays)
        if relocation.type == R.IRELATIVE or (is_listed and relocation.addend not in watched):
            cells[cell] = relocation.addend
    return cells


def _exported_resolvers(image: Image) -> dict[int, int]:
    return {index: symbol.value for index, symbol in image.exports if symbol.type == IFUNC}


def _redirect_init_and_fini(editor: Editor) -> None:
    dynamic = editor.image.segment(PT.DYNAMIC)
    assert dynamic is not None
    for row, (tag, function) in enumerate(editor.image.dynamic):
        if tag in (DT.INIT, DT.FINI):
            label = probes.AT_LOAD if tag == DT.INIT else guard.loader_label(function)
            entry = DYNAMIC.pack(tag, editor.address(label))
            editor.edits.put(dynamic.address + row * DYNAMIC.size, entry, "initialiser")


def _without_execution(content: bytes, guarded: Collection[Segment]) -> bytes:
    """Changes the program headers, so that the guard applies from the moment that the library is mapped."""
    data, addresses = bytearray(content), {segment.address for segment in guarded}
    elf = ElfFile(content)
    for index, segment in enumerate(elf.segments):
        if segment.type == PT.LOAD and segment.address in addresses:
            readable = segment._replace(flags=segment.flags & ~EXECUTE | READ)
            SEGMENT.pack_into(data, elf.segment_table + index * SEGMENT.size, *readable)
    return bytes(data)
