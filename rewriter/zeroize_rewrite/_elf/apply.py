"""Plan, assemble and patch: a library of a library in, the hardened file's bytes out."""

import hashlib
import struct
from dataclasses import dataclass

from zeroize_analysis.elf.image import Image
from zeroize_patches.specs import HANDLER_ALLOWANCE, Settings, Stub, Trampoline
from zeroize_patches.x86_64 import memory, runtime
from zeroize_patches.x86_64.assembler import Assembly
from zeroize_patches.x86_64.wiping.stubs import detour_label, stub_label
from zeroize_patches.x86_64.wiping.trampolines import entry_label

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._inputs.manifest import Manifest, code_digest, encode_manifest
from zeroize_rewrite._plan.analysed import AnalysedLibrary
from zeroize_rewrite._plan.entries import EntryPoint, plan_entries, watch_obstacle
from zeroize_rewrite._plan.inner import plan_inner
from zeroize_rewrite._plan.isolation import plan_isolation, wiping_functions

from .editor import Editor
from .edits import Edit
from .hooks import LOAD, UNLOAD, hook, hooked
from .redirect import jump_away, redirect_functions, retarget
from .sections import Name
from .tables import can_import

_GNU_PROPERTY, _X86_FEATURES, _BRANCH_TRACKING = 5, 0xC0000002, 1


@dataclass(frozen=True)
class Hardened:
    data: bytes
    manifest: Manifest
    entries: list[EntryPoint]
    edits: dict[int, Edit]
    assembly: Assembly


def harden(library: AnalysedLibrary) -> Hardened:
    image = library.image
    entries = plan_entries(library, can_import(image))
    specs = [entry.spec for entry in entries if entry.spec]
    wrapped = {spec.real for spec in specs}
    settings = _settings(library, specs)
    wiping = wiping_functions(library, [entry.address for entry in entries if entry.wipes_heap])
    inner = plan_inner(library, wrapped, any(library.reserves.functions[real].is_tracked for real in wrapped), wiping)
    stubs = {way for way in inner.calls.values() if isinstance(way, Stub)}
    is_stronger = settings.isolation or any(stub.release for stub in stubs)
    if is_stronger and not can_import(image):
        raise InputError(f"{library.path}: it has no relocation table to add to, which --isolate and --wipe-heap need")
    own = runtime.Hooks(hooked(image, LOAD), hooked(image, UNLOAD)) if is_stronger else runtime.Hooks(0, 0)
    assembly = runtime.assemble(specs, stubs, set(inner.pointers.values()), inner.detours, settings, own)

    editor = Editor(image, library.frames, assembly, memory.SIZE, runtime.imports(specs, stubs, settings))
    for when, label in ((LOAD, runtime.ON_LOAD), (UNLOAD, runtime.ON_UNLOAD)):
        if label in assembly.labels:
            hook(editor, when, editor.address(label))
    sizes = {routine.name: routine.end - routine.start for routine in assembly.routines}
    labels = {real: entry_label(real) for real in wrapped} | {real: stub_label(s) for real, s in inner.pointers.items()}
    redirect_functions(
        editor,
        library.program.address_loads,
        {at: (editor.address(label), sizes.get(label, 0)) for at, label in labels.items()},
    )
    for (site, size), way in inner.calls.items():
        retarget(editor, site, size, editor.address(stub_label(way)) if isinstance(way, Stub) else way)
    for detour in inner.detours:
        jump_away(editor, detour.start, detour.end - detour.start, editor.address(detour_label(detour)), "write to rsp")

    places = assembly.labels
    manifest = Manifest(
        stock_sha256=hashlib.sha256(image.data).hexdigest(),
        code_sha256=code_digest(
            image, image.code_ranges, {at: edit.content for at, edit in editor.edits.queued.items()}
        ),
        settings=settings,
        code=editor.code_address,
        data=editor.data_address,
        entries=tuple((places[entry_label(spec.real)], spec) for spec in specs),
        stubs=tuple(sorted((places[stub_label(stub)], stub) for stub in {*stubs, *inner.pointers.values()})),
        detours=tuple((places[detour_label(detour)], detour) for detour in inner.detours),
        unwrapped=tuple(
            (at, editor.address(labels[at]) if at in labels else at, watch_obstacle(library, at))
            for at in (entry.address for entry in entries if not entry.spec)
        ),
    )
    names = _names(library, editor, assembly, wrapped)
    data = editor.write(memory.addresses(editor.data_address), encode_manifest(manifest), names, ".zeroize")
    return Hardened(data, manifest, entries, editor.edits.queued, assembly)


def _settings(library: AnalysedLibrary, entries: list[Trampoline]) -> Settings:
    options, handler = library.knowledge.options, library.allowances.signal_handler
    return Settings(
        signals=options.signals,
        handler_allowance=HANDLER_ALLOWANCE if handler is None else handler,
        strategy=options.strategy,
        step=options.step,
        clear=tuple(sorted(set(options.clear))),
        speculative=options.attacker == "speculative",
        branch_tracking=is_marked_for_branch_tracking(library.image),
        isolation=plan_isolation(library, entries),
    )


def is_marked_for_branch_tracking(image: Image) -> bool:
    for note in (note for note in image.notes if (note.owner, note.type) == (b"GNU", _GNU_PROPERTY)):
        for at in range(0, len(note.content) - 11, 8):
            kind, size, features = struct.unpack_from("<III", note.content, at)
            if (kind, size) == (_X86_FEATURES, 4):
                return bool(features & _BRANCH_TRACKING)
    # A caller may be built for it even so, and a function that has `endbr64` should keep it.
    return any(image.rest(symbol.value, 4) == b"\xf3\x0f\x1e\xfa" for _, symbol in image.exports)


def _names(library: AnalysedLibrary, editor: Editor, assembly: Assembly, wrapped: set[int]) -> list[Name]:
    """Each routine as `zeroize.NAME`, and each real function under the name that its trampoline took over."""
    functions = {entry_label(real): library.names(real)[0].replace("@", ".") for real in wrapped}
    names = [
        Name(f"zeroize.{functions.get(r.name, r.name)}", editor.address(r.name), r.end - r.start)
        for r in assembly.routines
    ]
    moved = {s.value: s for _, s in library.image.exports if s.value in wrapped}
    return names + [Name(functions[entry_label(real)], real, symbol.size) for real, symbol in moved.items()]
