"""What angr finds in a file, free of angr's own types."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class FlowBlock(NamedTuple):
    """A basic block."""

    end: int
    targets: tuple[int, ...]  # where the last one leads; for a call, without the place that it returns to


class LoaderSlot(NamedTuple):
    """A pointer that only the loader writes."""

    target: int | str | None  # a function, an import, or what an IFUNC resolver chooses
    is_lazy: bool


@dataclass(frozen=True)
class ControlFlow:
    engine: str  # angr, with its version
    blocks: Mapping[int, FlowBlock]  # by the address of each instruction in them
    slots: Mapping[int, LoaderSlot]
    pointers: Mapping[int, int]  # cell -> the code that its relocation leads to
    unreached: tuple[int, ...]  # the hints, in order, that angr found no way to
    stepped_over: int  # how many instructions angr could not lift
