"""What a declaration says about how a function is called."""

from dataclasses import dataclass
from typing import Literal

from zeroize_patches.abi import Results

ParameterKind = Literal["integer", "pointer", "float", "other", "callback"]


@dataclass(frozen=True)
class Parameter:
    """One argument. The hidden ones, `this` and the address of a result in memory, are listed too."""

    name: str
    kind: ParameterKind
    size: int  # of the argument itself, so 8 for a pointer; 0 when unknown
    const: bool  # a pointer to memory that the function does not write


@dataclass(frozen=True)
class Prototype:
    results: Results
    stack_bytes: int | None  # of the fixed arguments, a multiple of 8; None when the declaration does not settle it
    variadic: bool
    source: str
    parameters: tuple[Parameter, ...] = ()


def superset(first: Prototype, second: Prototype) -> Prototype:
    """A prototype that is safe for code that is called in both ways."""
    a, b = first.results, second.results
    rax = max(a.rax, b.rax)
    if a.rax and b.rax and (a.rax, a.signed) != (b.rax, b.signed):
        rax = max(rax, 4)  # the two are extended differently, so neither extension may be redone
    results = Results(
        rax=rax,
        rdx=max(a.rdx, b.rdx),
        xmm0=max(a.xmm0, b.xmm0),
        xmm1=max(a.xmm1, b.xmm1),
        x87=max(a.x87, b.x87),
        signed=rax < 4 and (a.signed or b.signed),
    )
    unknown = first.stack_bytes is None or second.stack_bytes is None
    return Prototype(
        results=results,
        stack_bytes=None if unknown else max(first.stack_bytes or 0, second.stack_bytes or 0),
        variadic=first.variadic or second.variadic,
        source=first.source,
        parameters=max(first.parameters, second.parameters, key=len),
    )
