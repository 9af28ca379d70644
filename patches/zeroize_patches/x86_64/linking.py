"""What a library does as it loads, so that its own calls and its group's cost little. runtime/linking has the C."""

import struct

from zeroize_patches.specs import Group, OwnSlots

from .wiping.trampolines import entry_label

OWN_SLOT = struct.Struct("<III")  # struct own_slot


def group_record(group: Group) -> str:
    """Goes at the start of the added code, where the other members look for it."""
    return f"group_record:\n.data {group.identity}\n.offsets 0x0, hints, group_registry"


def bind_own_slots(slots: OwnSlots) -> str:
    rows = (f".offsets 0x0, {slot:#x}, {entry_label(target)}, {target:#x}" for slot, target in slots.targets)
    return f"""
    .routine start_own_slots
        .clobbers caller_saved
        lea rdi, [rip + @0x0]
        lea rsi, [rip + @own_slots]
        mov edx, {len(slots.targets)}
        mov ecx, {slots.read_only[0]}
        mov r8d, {slots.read_only[1]}
        jmp @bind_own_slots
    .embed linking
    .align 4
    own_slots:
    """ + "\n".join(rows)


def join_group(group: Group) -> str:
    return f"""
    .routine start_group
        .clobbers caller_saved
        {"mov rdi, qword ptr [rip + @image_size]" if group.wipes_for_others else "xor edi, edi"}
        mov esi, {group.peers}
        {f"mov rdx, qword ptr [rip + @slot.{group.anchor}]" if group.anchor else ""}
        jmp @{"follow_leader" if group.anchor else "lead_group"}
    .embed linking, leave_group, group_registry
    """
