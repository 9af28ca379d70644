"""What the added code is asked to do."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from zeroize_patches.x86_64.abi import Results

Signals = Literal["detect", "always", "ignore"]
Strategy = Literal["auto", "unrolled", "loop", "loop-fenced"]
Keys = Literal["use", "require", "off"]
Part = Literal["stack", "general", "vector", "flags"]
ALL_PARTS: tuple[Part, ...] = ("stack", "general", "vector", "flags")
# What a signal handler may use below the kernel's frame; it pushes some of the interrupted registers again.
HANDLER_ALLOWANCE = 1024


@dataclass(frozen=True)
class Isolation:
    stack_size: int
    keys: Keys


@dataclass(frozen=True)
class Settings:
    signals: Signals = "detect"
    handler_allowance: int = HANDLER_ALLOWANCE
    strategy: Strategy = "auto"
    step: int = 32  # the widest store; a processor that lacks it takes its own widest
    clear: tuple[Part, ...] = ALL_PARTS
    speculative: bool = False
    branch_tracking: bool = False  # the library is marked for CET, so indirect branches need `endbr64`
    isolation: Isolation | None = None

    @property
    def uses_tripwire(self) -> bool:
        return self.signals == "detect" and "stack" in self.clear

    @property
    def is_fenced(self) -> bool:
        return self.speculative or self.strategy == "loop-fenced"


@dataclass(frozen=True, order=True)
class Clearing:
    """What one entry point does with the registers."""

    results: Results
    x87: bool = True  # False where no x87 or MMX instruction can run
    microsoft: bool = False  # rsi, rdi and xmm6 to xmm15 go back as the function left them


class SecretOutput(NamedTuple):
    """Positions count integer and pointer arguments, from 1."""

    argument: int
    length: int | None
    length_argument: int | None
    has_narrow_length: bool = False  # the length is an int, so the top half of its register is undefined


@dataclass(frozen=True)
class Isolated:
    stack_arguments: int
    outputs: tuple[SecretOutput, ...] = ()


@dataclass(frozen=True)
class Trampoline:
    real: int
    reserve: int  # stack that the function may use without passing a mark
    copied: int | None  # bytes of stack arguments; None keeps a record and shares the caller's frame
    clearing: Clearing
    unwinds: bool = False
    # Where a pointer in the library leads here too: "jump" to the function, or "mark" first.
    from_inside: Literal["jump", "mark"] | None = None
    isolated: Isolated | None = None


class Stub(NamedTuple):
    """Stands between a call in the library and its target."""

    target: int
    reserve: int | None = None  # what to mark first
    # The call went through this slot. It takes the short way only while the slot holds our trampoline.
    slot: int | None = None
    fallback: int | None = None  # the PLT stub, where there is one
    release: str | None = None  # the import that frees a block, to be reached through its wiping stand-in


class Moved(NamedTuple):
    code: bytes
    mnemonic: str
    operands: str
    reserve: int | None  # set where the instruction is a marked write to rsp


class Detour(NamedTuple):
    start: int
    instructions: tuple[Moved, ...]

    @property
    def end(self) -> int:
        return self.start + sum(len(instruction.code) for instruction in self.instructions)
