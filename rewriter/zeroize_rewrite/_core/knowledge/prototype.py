"""What a declaration says about how a function is called."""

from dataclasses import dataclass
from functools import reduce
from typing import Literal

from zeroize_patches.x86_64.abi import Results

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
    exact: bool = True  # False when `results` is a safe superset, so that a kept register may hold a leftover
    gives_results: bool = True  # False for a rule that is only about the arguments
    may_be_void: bool = False  # rax is kept by a rule that is meant for any function without a float or a struct
    if_microsoft: Results | None = None  # its results under `ms_abi`, where the declaration would not show that


def widest(first: Results, second: Results) -> Results:
    """Gives the registers to keep when a function may return either result."""
    rax = max(first.rax, second.rax)
    if first.rax and second.rax and (first.rax, first.signed) != (second.rax, second.signed):
        rax = max(rax, 4)  # the two are extended differently, so neither extension may be redone
    return Results(
        rax=rax,
        rdx=max(first.rdx, second.rdx),
        xmm0=max(first.xmm0, second.xmm0),
        xmm1=max(first.xmm1, second.xmm1),
        x87=max(first.x87, second.x87),
        signed=rax < 4 and (first.signed or second.signed),
    )


def superset(first: Prototype, second: Prototype) -> Prototype:
    """A prototype that is safe for code that is called in both ways."""
    sizes = [size for size in (first.stack_bytes, second.stack_bytes) if size is not None]
    under_microsoft = [each.if_microsoft for each in (first, second) if each.if_microsoft is not None]
    if under_microsoft:
        under_microsoft += [first.results, second.results]
    return Prototype(
        results=widest(first.results, second.results),
        stack_bytes=max(sizes) if len(sizes) == 2 else None,
        variadic=first.variadic or second.variadic,
        source=first.source,
        parameters=max(first.parameters, second.parameters, key=len),
        exact=first.exact and second.exact and first.results == second.results,
        gives_results=first.gives_results or second.gives_results,
        may_be_void=first.may_be_void or second.may_be_void,
        if_microsoft=reduce(widest, under_microsoft) if under_microsoft else None,
    )
