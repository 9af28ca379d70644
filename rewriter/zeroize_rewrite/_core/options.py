"""What the user can ask of a rewrite."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from zeroize_patches.specs import ALL_PARTS, Keys, Part, Signals, WipeStrategy

from zeroize_rewrite._errors import InputError

# How far a reserve may exceed the depth that every path reaches; a deeper call gets a mark. With less, libsodium's
# secretbox needs a tracked frame, which doubles what it pays.
SLACK = 2560
LEAST_EXTRA_STACK = 512  # the red zone, the added frame, and what a wipe rounds up
STEPS = (8, 16, 32, 64)
BoundaryKind = Literal["auto", "file", "crypto"]
Attacker = Literal["sequential", "speculative"]
Handlers = Literal["any", "alternate-stack", "none"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the command-line option of the same name; docs/commands.md describes them."""

    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    entries: Sequence[str] = ()
    headers: Sequence[Path | str] = ()
    include_dirs: Sequence[Path | str] = ()
    defines: Sequence[str] = ()
    returns: Literal["scalar"] | None = None
    policies: Sequence[Path | str] = ()
    signals: Signals = "detect"
    strategy: WipeStrategy = "auto"
    step: int = 32
    clear: Sequence[Part] = ALL_PARTS
    attacker: Attacker = "sequential"
    isolate: bool = False
    protection_keys: Keys = "use"
    wipe_heap: bool = False
    ignore_integrity: bool = False
    extra_stack: int | None = None
    cross_check: bool = False
    boundary: BoundaryKind = "auto"
    every_function: bool = False
    signal_handlers: Handlers = "any"
    isolate_heap: bool = False
    distrust_hints: bool = False
    wipe_allocators: bool = False

    def __post_init__(self) -> None:
        for name in ("only", "skip", "entries", "headers", "include_dirs", "defines", "policies", "clear"):
            if isinstance(getattr(self, name), str | Path):
                raise InputError(f"{name} takes a list, not a single value")
        parts: Sequence[str] = self.clear or [""]
        given: list[tuple[str, object, Sequence[object]]] = [
            ("returns", self.returns, (None, "scalar")),
            ("signals", self.signals, get_args(Signals)),
            ("strategy", self.strategy, get_args(WipeStrategy)),
            ("protection_keys", self.protection_keys, get_args(Keys)),
            ("boundary", self.boundary, get_args(BoundaryKind)),
            ("signal_handlers", self.signal_handlers, get_args(Handlers)),
            ("step", self.step, STEPS),
            ("attacker", self.attacker, get_args(Attacker)),
            *(("clear", part, ALL_PARTS) for part in parts),
        ]
        for name, value, allowed in given:
            if value not in allowed:
                raise InputError(f"{name} cannot be {value!r}; choose from {', '.join(map(str, allowed))}")
        if self.extra_stack is not None and (type(self.extra_stack) is not int or self.extra_stack < LEAST_EXTRA_STACK):
            raise InputError(f"extra_stack cannot be {self.extra_stack!r}; give at least {LEAST_EXTRA_STACK} bytes")
        if self.distrust_hints and self.extra_stack is not None:
            raise InputError("--distrust-hints adds a frame to each level of a recursion, so --extra-stack cannot hold")
        if self.attacker == "speculative" and self.strategy == "loop":
            raise InputError("an unfenced loop cannot stop a speculative attacker; use --strategy loop-fenced")
