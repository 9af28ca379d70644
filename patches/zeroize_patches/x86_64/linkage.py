"""What a piece of assembly needs in order to be a shared library of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .assembler import Assembly


@dataclass(frozen=True)
class Module:
    """Its code can name `base`, where it is loaded, `code`, and `symbol.NAME`, the value of each export."""

    assembly: Assembly
    exports: Sequence[str]
    imports: Mapping[str, str] = field(default_factory=dict)  # a slot's label -> the weak symbol that fills it
    needed: Sequence[str] = ()
    constructor: str | None = None
    # Labels and their sizes. Both start as zero; `tables` lie between `base` and `code`, with the slots and symbols.
    tables: Mapping[str, int] = field(default_factory=dict)
    variables: Mapping[str, int] = field(default_factory=dict)


def gnu_hash(name: str) -> int:
    value = 5381
    for byte in name.encode():
        value = (value * 33 + byte) % (1 << 32)
    return value


def text(label: str, content: bytes) -> str:
    """A C string, to follow the last instruction of a routine."""
    return f"\n{label}:\n.constant {content.hex()}00\n"
