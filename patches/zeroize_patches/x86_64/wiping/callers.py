"""Tests where a return address lies: in this file, in another member of its group, or outside."""

from collections.abc import Iterator, Sequence

from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.directives import scratch, skip_next


def in_this_file(spare: str, return_address: str) -> str:
    """Sets the carry flag if so."""
    test = f"lea {spare}, [rip + @image_end]\nsub {spare}, {return_address}\ncmp {spare}, qword ptr [rip + @image_size]"
    return scratch(spare, test)


def if_member(spare: str, address: str, then: str, settings: Settings) -> str:
    """Jumps with the carry flag set if it lies in a member that has joined. runtime/linking/group.c fills the peers."""
    peers = (f"qword ptr [rip + @peer_{number}" for number in range(settings.group.peers if settings.group else 0))
    return "\n".join(
        f"mov {spare}, {peer}]\nsub {spare}, {address}\ncmp {spare}, {peer}.size]\njb @{then}" for peer in peers
    )


def from_outside(settings: Settings, keeps_r11: bool = False) -> str:
    """Clears the carry flag if the return address at rsp is outside the boundary and the group. It uses the red zone.

    A frameless call asks at both its ends. The answers differ only if its caller's destructor has run in between.
    """
    if settings.is_partial:
        return "call @is_inside"
    test = in_this_file("r11", "qword ptr [rsp]")
    if settings.group:
        test += f"\n{skip_next('jb')}\ncall @is_member"
    return f"mov qword ptr [rsp - 16], r11\n{test}\nmov r11, qword ptr [rsp - 16]" if keeps_r11 else test


def search_tree(name: str, borders: Sequence[str], spare: str, address: str) -> str:
    """Goes to `name.yes` if the address lies past an odd number of the borders, which are in order, or to `name.no`."""

    def place(low: int, high: int) -> str:
        """For an address that lies past the borders before `low`, and not past those from `high` on."""
        if low == high:
            return f"{name}.yes" if low % 2 else f"{name}.no"
        return f"{name}.{low}_{high}"

    def search(low: int, high: int) -> Iterator[str]:
        middle = (low + high) // 2
        yield f"{place(low, high)}:\nlea {spare}, [rip + @{borders[middle]}]\ncmp {spare}, {address}"
        yield f"jb @{place(middle + 1, high)}"
        yield from search(low, middle) if low < middle else [f"jmp @{place(low, middle)}"]
        yield from search(middle + 1, high) if middle + 1 < high else ()

    return "\n".join(search(0, len(borders)))


def is_in_frameless(ranges: Sequence[tuple[int, int]]) -> str:
    """Sets the carry flag if the return address in rcx may be that of a frameless function's call, in a detour too."""
    borders = [*(f"{edge:#x}.exact" for pair in ranges for edge in pair), "detours", "detours_end"]
    return f"""
    .routine is_in_frameless
        .clobbers rax
        {search_tree("is_in_frameless", borders, "rax", "rcx")}
    is_in_frameless.yes:
        stc
        ret
    is_in_frameless.no:
        clc
        ret
    """


def routines(settings: Settings) -> str:
    """Each sets the carry flag if the caller of the trampoline that calls it will wipe."""
    caller = "qword ptr [rsp + 8]"
    return f"""
    .align 64
    .routine is_own_or_member
        .clobbers r11
        .falls_into is_member
        {in_this_file("r11", caller)}
        jb @is_member.done

    .routine is_member
        .clobbers r11
        {if_member("r11", caller, "is_member.done", settings)}
    is_member.done:
        ret
    """
