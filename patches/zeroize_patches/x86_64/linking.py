"""What a library does as it loads, so that its own calls and its group's cost little. runtime/linking has the C."""

import struct
from collections.abc import Iterable, Mapping

from zeroize_patches.specs import Group, MemberSlots, OwnSlots, Trampoline

from .wiping.trampolines import entry_label

OWN_SLOT = struct.Struct("<III")  # struct own_slot
RECORD, OFFER, MEMBER_SLOT = map(struct.Struct, ("<16s9I", "<III", "<II"))  # of record.h


def group_record(group: Group, slots: MemberSlots) -> str:
    """Goes at the start of the added code, where the other members look for it."""
    start, size = slots.read_only
    return f"""
    group_record:
    .data {group.identity}
    .offsets 0x0, group_record, hints, group_registry, offers, member_slots, member_slots, member_slots_end
    .data {struct.pack("<II", start, start + size).hex()}
    """


def group_tables(entries: Iterable[Trampoline], slots: MemberSlots, labels: Mapping[str, int]) -> str:
    offered = sorted((entry for entry in entries if entry.is_offered), key=lambda each: labels[entry_label(each.real)])
    offers = (
        f".offsets 0x0, {entry_label(entry.real)}, {entry.real:#x}\n.data {struct.pack('<I', entry.reserve).hex()}"
        for entry in offered
    )
    rows = (f".data {MEMBER_SLOT.pack(*row).hex()}" for row in slots.reserves)
    return "\n".join([".align 4\noffers:", *offers, "member_slots:", *rows, "member_slots_end:"])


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
