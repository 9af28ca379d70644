"""The manifest of a library in format 1, whose calls kept records outside the stack, and its terms in today's."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from zeroize_patches.specs import Clearing, Detour, Door, Isolated, Mark, Moved, RspWrite, Settings, Stub, Trampoline


@dataclass(frozen=True)
class Entry1:
    real: int
    reserve: int
    copied: int | None  # None where it kept a record
    clearing: Clearing
    unwinds: bool = False
    from_inside: Literal["jump", "mark"] | None = None
    isolated: Isolated | None = None

    def today(self) -> Trampoline:
        shape: Literal["fixed", "frameless"] = "frameless" if self.copied is None else "fixed"
        rest = self.clearing, self.unwinds, self.from_inside, self.isolated
        return Trampoline(self.real, self.reserve, shape, self.copied or 0, *rest)


class Stub1(NamedTuple):
    target: int
    reserve: int | None = None
    slot: int | None = None
    plt: int | None = None
    release: str | None = None

    def today(self) -> Stub:
        return Stub(self.target, None if self.reserve is None else Mark(self.reserve, None), *self[2:])

    def as_door(self) -> Door:
        """Pointers could lead to any stub that had no slot."""
        return Door(self.target, self.today().mark, None, False)


class Detour1(NamedTuple):
    start: int
    instructions: tuple[tuple[bytes, str, str, int | None], ...]

    def today(self) -> Detour:
        moved, address = [], self.start
        for code, mnemonic, operands, reserve in self.instructions:
            hook = None if reserve is None else RspWrite(reserve, True)
            moved.append(Moved(address, code, mnemonic, operands, rsp_write=hook))
            address += len(code)
        return Detour(tuple(moved))


@dataclass(frozen=True)
class Manifest1:
    stock_sha256: str
    code_sha256: str
    settings: Settings
    code: int
    data: int
    entries: tuple[tuple[int, Entry1], ...]
    stubs: tuple[tuple[int, Stub1], ...]
    detours: tuple[tuple[int, Detour1], ...]
    unwrapped: tuple[tuple[int, int, str | None], ...] = ()
