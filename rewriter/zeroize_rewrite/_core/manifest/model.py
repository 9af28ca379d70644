"""What a hardened file says about itself, whatever the format that it was stored in."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from zeroize_patches.release_specs import NO_RELEASE_WIPES, ReleaseWipes
from zeroize_patches.specs import (
    Additions,
    CallbackSite,
    Cleanup,
    Detour,
    Door,
    EntryPatch,
    Hooks,
    MemberSlots,
    OwnSlots,
    PartialBoundary,
    Settings,
    Stub,
    Trampoline,
)


class MovedPlace(NamedTuple):
    address: int  # of the instruction in the stock library
    start: int  # of all that the detour does for it
    copy: int  # of the instruction itself


class EntryPatchPlace(NamedTuple):
    """Offsets in the added code."""

    patch: EntryPatch
    destination: int  # where the jump in the function's first bytes leads
    body: int  # where the function now starts for callers that skip that jump


class PartialPlaces(NamedTuple):
    entry_patches: tuple[EntryPatchPlace, ...]
    inside: tuple[tuple[int, int], ...]
    test: int  # the offset of `is_inside`


class Change(NamedTuple):
    """Something in the stock file that now leads elsewhere. Only a digest of all of them is stored."""

    kind: Literal["branch", "pointer", "export", "tag"]
    place: int  # the end of the instruction, the cell, the symbol's index or the tag
    values: tuple[int, ...]


class Bookkeeping(NamedTuple):
    """Offsets of the routines that keep the hints and the trail, and of the code and variables that they look at."""

    count_call: int
    release: int
    count_in: int
    release_frameless: int
    find_floor: int
    extend: int
    lay_trail: int
    is_in_frameless: int
    tracked_frames: int
    frameless_code: int
    detours: int
    detours_end: int
    hints: int
    peer_0: int
    must_sweep: int


@dataclass(frozen=True)
class AddedBytes:
    code_size: int
    code_sha256: str
    data_size: int
    unwind_index: tuple[int, int]  # address and size
    constants_sha256: str  # from the start of their segment to the end of that index
    imports: tuple[str, ...]
    first_slot: int
    changes_sha256: str


@dataclass(frozen=True)
class Manifest:
    stock_sha256: str
    code_sha256: str  # of the library's own code, as patched
    settings: Settings
    code: int  # address of the added code; the places below are offsets in it
    data: int
    added: AddedBytes
    entries: tuple[tuple[int, Trampoline], ...]
    stubs: tuple[tuple[int, Stub], ...]
    detours: tuple[tuple[int, Detour], ...]
    # Entry points without a trampoline: the function, where pointers to it lead, and why an audit cannot watch it.
    unwrapped: tuple[tuple[int, int, str | None], ...] = ()
    doors: tuple[tuple[int, Door], ...] = ()
    moved: tuple[MovedPlace, ...] = ()
    hand_over: int | None = None
    cleanups: tuple[Cleanup, ...] = ()
    bare_targets: tuple[int, ...] = ()
    hooks: Hooks | None = None
    partial: PartialPlaces | None = None
    callback_sites: tuple[tuple[int, CallbackSite], ...] = ()
    release_wipes: ReleaseWipes = NO_RELEASE_WIPES
    own_slots: OwnSlots = OwnSlots()  # noqa: RUF009, since it is a tuple
    waiting_fixed_frame: int | None = None  # an entry point with such a frame, to try the wipes before a wait under
    member_slots: MemberSlots = MemberSlots()  # noqa: RUF009
    own_slot_rows: int | None = None  # the offset of their table, with the slot, trampoline and function of each
    frameless_calls: tuple[tuple[int, int], ...] = ()
    bookkeeping: Bookkeeping | None = None  # None if it is outdated
    outside_code: int | None = None  # where the added code starts that counts as outside the file
    # Why the file should be hardened again. Its added code keeps to another protocol, and is not emulated or proved.
    outdated: str | None = None
    realloc_over_allocates: bool = True  # whether a stand-in for realloc leaves a large block room to grow

    @property
    def additions(self) -> Additions:
        return Additions(
            settings=self.settings,
            trampolines=tuple(entry for _, entry in self.entries),
            stubs=tuple(stub for _, stub in self.stubs),
            doors=tuple(door for _, door in self.doors),
            detours=tuple(detour for _, detour in self.detours),
            cleanups=self.cleanups,
            bare_targets=self.bare_targets,
            hooks=self.hooks,
            own_slots=self.own_slots,
            member_slots=self.member_slots,
            frameless_calls=self.frameless_calls,
            release_wipes=self.release_wipes,
            partial=self.partial
            and PartialBoundary(tuple(each.patch for each in self.entry_patches), self.partial.inside),
            callback_sites=tuple(site for _, site in self.callback_sites),
        )

    @property
    def entry_patches(self) -> tuple[EntryPatchPlace, ...]:
        return self.partial.entry_patches if self.partial else ()

    @property
    def bodies(self) -> dict[int, int]:
        """The function that starts at each of these addresses in the added code, its first bytes being taken."""
        return {self.code + place.body: place.patch.real for place in self.entry_patches}

    @property
    def wrapped_functions(self) -> dict[int, int]:
        """The function behind each trampoline and door, by the address of that trampoline or door."""
        doors = {self.code + offset: door.target for offset, door in self.doors}
        return doors | {self.code + offset: entry.real for offset, entry in self.entries}
