"""Makes the copy of a library in which every pointer to an entry point leads to a probe."""

from zeroize_analysis.elf.image import DT, DYNAMIC, PT
from zeroize_patches.x86_64.audit import layout, probes, process
from zeroize_patches.x86_64.wiping.inner_frames import HAND_OVER_PADDING

from zeroize_rewrite._elf.editor import Editor
from zeroize_rewrite._elf.redirect import jump_away, redirect_functions
from zeroize_rewrite._elf.sections import Name
from zeroize_rewrite._errors import InputError
from zeroize_rewrite._plan.loading import can_import

from .watched import WatchedLibrary


def instrument(library: WatchedLibrary, tally_path: bytes, saved_bytes: int) -> bytes:
    image = library.image
    if not can_import(image):
        raise InputError(f"{library.path}: it has no relocation table to add to, which an audit needs")
    targets = [each.target for each in library.watched]
    assembly = probes.assemble(targets, tally_path, image.tags.get(DT.INIT), saved_bytes, library.hand_over)
    editor = Editor(image, library.frames, assembly, layout.DATA_SIZE, process.IMPORTS)
    sizes = {routine.name: routine.end - routine.start for routine in assembly.routines}
    labels = {target: probes.probe_label(target) for target in targets}
    destinations = {target: (editor.address(label), sizes[label]) for target, label in labels.items()}
    redirect_functions(editor, library.address_loads, destinations)
    if library.hand_over is not None:
        jump_away(editor, library.hand_over, HAND_OVER_PADDING, editor.address(probes.SEE_THROUGH), "audit")
    dynamic = image.segment(PT.DYNAMIC)
    assert dynamic is not None
    for row, (tag, _) in enumerate(image.dynamic):
        if tag == DT.INIT:
            entry = DYNAMIC.pack(tag, editor.address(probes.AT_LOAD))
            editor.edits.put(dynamic.address + row * DYNAMIC.size, entry, "initialiser")
    names = [Name(f"audit.{name}", editor.address(name), size) for name, size in sizes.items()]
    return editor.write(layout.addresses(editor.data_address), None, names, ".audit")
