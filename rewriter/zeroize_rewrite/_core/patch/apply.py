"""Applies a Plan to a library: assembles what it adds, and makes the changes that it lists."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_patches.specs import Additions, EntryPatch, Stub
from zeroize_patches.x86_64 import cfi, memory, runtime
from zeroize_patches.x86_64.assembler import Assembly
from zeroize_patches.x86_64.isolation import callbacks
from zeroize_patches.x86_64.wiping.detours import detour_label, moved_label
from zeroize_patches.x86_64.wiping.exceptions import cleanup_label
from zeroize_patches.x86_64.wiping.partial import body_label, saver_label
from zeroize_patches.x86_64.wiping.stubs import door_label, stub_label
from zeroize_patches.x86_64.wiping.trampolines import entry_label

from zeroize_rewrite._core.manifest import Manifest, code_digest, encode_manifest
from zeroize_rewrite._core.manifest.model import AddedBytes, Bookkeeping, EntryPatchPlace, MovedPlace, PartialPlaces
from zeroize_rewrite._core.plan.loading import LOAD, UNLOAD, is_hooked_by_tag
from zeroize_rewrite._core.plan.plan import Plan

from .editor import Editor
from .edits import Edit
from .hooks import hook, lead_tag
from .redirect import call_at_end, lead_to_detours, redirect_functions, retarget
from .sections import Name


@dataclass(frozen=True)
class Hardened:
    data: bytes
    manifest: Manifest
    edits: Mapping[int, Edit]
    assembly: Assembly
    notes: tuple[str, ...]


def apply_plan(plan: Plan, image: Image, frames: UnwindTables) -> Hardened:
    additions = plan.additions
    assembly = runtime.assemble(additions)
    data_size = memory.size(additions.settings.isolation is not None)
    editor = Editor(image, frames, assembly, data_size, runtime.imports(additions))
    _lead_to_added_code(plan, editor, assembly)
    for cleanup in additions.cleanups:
        own = editor.address(cleanup_label(cleanup)), cleanup.lsda
        editor.replace_unwind_record(cfi.Description(cleanup.start, cleanup.size, cleanup.program, (), own))
    manifest: Manifest | None = None

    def packed_manifest(added: AddedBytes) -> bytes:
        nonlocal manifest
        manifest = _manifest(plan, image, editor, assembly.labels, added)
        return encode_manifest(manifest)

    variables, names = memory.addresses(editor.data_address), _names(plan, editor, assembly)
    data = editor.write(variables, packed_manifest, names, ".zeroize")
    assert manifest is not None
    return Hardened(data, manifest, editor.edits.queued, assembly, tuple(editor.notes))


def _lead_to_added_code(plan: Plan, editor: Editor, assembly: Assembly) -> None:
    additions = plan.additions
    sizes = {routine.name: routine.end - routine.start for routine in assembly.routines}
    labels = {entry.real: entry_label(entry.real) for entry in additions.trampolines}
    labels |= {door.target: door_label(door.target) for door in additions.doors}
    destinations = {at: (editor.address(label), sizes.get(label, 0)) for at, label in labels.items()}
    hooked_cells = []
    for when, label in ((LOAD, runtime.ON_LOAD), (UNLOAD, runtime.ON_UNLOAD)):
        if label in assembly.labels:
            hook(editor, when, editor.address(label))
            hooked_cells += [] if is_hooked_by_tag(editor.image, when) else [editor.image.tags[when[1]]]
        elif additions.partial is None:
            lead_tag(editor, when, destinations)
    if additions.partial is None:
        redirect_functions(editor, plan.boundary.address_loads, destinations, hooked_cells)
    bodies = {patch.real: editor.address(body_label(patch.real)) for patch in additions.entry_patches}
    for (site, size), target in plan.calls.items():
        retarget(
            editor,
            site,
            size,
            editor.address(stub_label(target)) if isinstance(target, Stub) else bodies.get(target, target),
        )
    patch_labels = {patch.site: _jump_label(patch, assembly.labels) for patch in additions.entry_patches}
    lead_to_detours(
        editor, {each: editor.address(patch_labels.get(each.start) or detour_label(each)) for each in additions.detours}
    )
    for switch in additions.release_wipes.switches:
        editor.edits.put(
            switch.address, bytes([editor.image.read(switch.address, 1)[0] | switch.mask]), "pool's switch"
        )
    for callback in additions.callback_sites:
        call_at_end(editor, callback.start, callback.end, editor.address(callbacks.site_label(callback)))


def _jump_label(patch: EntryPatch, labels: Mapping[str, int]) -> str:
    return next(label for name in (saver_label, entry_label, door_label) if (label := name(patch.real)) in labels)


def _partial_places(additions: Additions, places: Mapping[str, int]) -> PartialPlaces | None:
    if additions.partial is None:
        return None
    entry_patches = (
        EntryPatchPlace(patch, places[_jump_label(patch, places)], places[body_label(patch.real)])
        for patch in additions.entry_patches
    )
    return PartialPlaces(tuple(entry_patches), additions.partial.inside, places["is_inside"])


def _manifest(plan: Plan, image: Image, editor: Editor, places: Mapping[str, int], added: AddedBytes) -> Manifest:
    additions = plan.additions
    doors = {door.target: editor.address(door_label(door.target)) for door in additions.doors}
    offsets = {name: at - editor.code_address for name, at in memory.addresses(editor.data_address).items()} | {
        **places
    }
    changed = {at: edit.content for at, edit in editor.edits.queued.items()}
    return Manifest(
        stock_sha256=hashlib.sha256(image.data).hexdigest(),
        code_sha256=code_digest(image, image.code_ranges, changed),
        settings=additions.settings,
        code=editor.code_address,
        data=editor.data_address,
        added=added,
        entries=tuple((places[entry_label(entry.real)], entry) for entry in additions.trampolines),
        stubs=tuple((places[stub_label(stub)], stub) for stub in additions.stubs),
        detours=tuple((places[detour_label(detour)], detour) for detour in additions.detours),
        unwrapped=tuple((at, doors.get(at, at), why) for at, why in plan.boundary.unwatched.items()),
        doors=tuple((places[door_label(door.target)], door) for door in additions.doors),
        moved=tuple(
            MovedPlace(moved.address, places[moved_label(moved)], places[f"{moved_label(moved)}.copy"])
            for moved in additions.steps
        ),
        hand_over=places["hand_over"],
        cleanups=additions.cleanups,
        bare_targets=additions.bare_targets,
        hooks=additions.hooks,
        own_slot_rows=places.get("own_slots"),
        bookkeeping=Bookkeeping(*(offsets[name] for name in Bookkeeping._fields)),
        frameless_calls=additions.frameless_calls,
        own_slots=additions.own_slots,
        waiting_fixed_frame=next(iter(additions.frame_table.fixed_frames), None) if additions.frame_table else None,
        member_slots=additions.member_slots,
        release_wipes=additions.release_wipes,
        partial=_partial_places(additions, places),
        outside_code=places.get("image_end"),
        callback_sites=tuple((places[callbacks.site_label(site)], site) for site in additions.callback_sites),
    )


def _names(plan: Plan, editor: Editor, assembly: Assembly) -> list[Name]:
    """Each routine as `zeroize.NAME`, and each real function under the name that its trampoline took over."""
    wrapped = {entry.address: entry.names[0].replace("@", ".") for entry in plan.boundary.entries if entry.spec}
    functions = {entry_label(real): name for real, name in wrapped.items()}
    names = [
        Name(
            callbacks.symbol(r.name) or f"zeroize.{functions.get(r.name, r.name)}",
            editor.address(r.name),
            r.end - r.start,
        )
        for r in assembly.routines
    ]
    if plan.additions.partial:  # the exports stay where they are
        return names
    moved = {symbol.value: symbol for _, symbol in editor.image.exports if symbol.value in wrapped}
    return names + [Name(wrapped[real], real, symbol.size) for real, symbol in sorted(moved.items())]
