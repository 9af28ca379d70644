"""The psABI's classes of arguments and results (section 3.2.3, "Parameter Passing").

Compilers disagree at its edges, and a declaration does not tell which one built the library. So each type yields
every way in which it may be passed, and a prototype covers them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache, reduce
from itertools import product

from zeroize_patches.x86_64.abi import ARGUMENT_ALIGNMENT, ARGUMENTS, SCALAR, VOID, Results

from .datatypes import LARGEST_IN_REGISTERS, POINTER, Bits, Record, Scalar, Type, Unknown, Void
from .prototype import Parameter, Prototype, widest

VECTOR_ARGUMENTS = 8  # xmm0 to xmm7
SSE_BYTES = 16
EIGHTBYTE = 8


class AbiClass(Enum):
    NONE = auto()
    INTEGER = auto()
    SSE = auto()
    SSEUP = auto()
    X87 = auto()
    MEMORY = auto()
    REFERENCE = auto()  # the caller makes a copy and passes its address


# A value has a class for each eightbyte. X87 stands for a whole register; MEMORY and REFERENCE stand alone.
Classes = tuple[AbiClass, ...]
IN_MEMORY: Classes = (AbiClass.MEMORY,)
BY_REFERENCE: Classes = (AbiClass.REFERENCE,)


@dataclass(frozen=True)
class Signature:
    result: Type
    parameters: Sequence[tuple[str, Type]]
    variadic: bool = False
    prototyped: bool = True
    may_take_vtt: bool = False  # a constructor or destructor gets one more pointer if its class has a virtual base


def microsoft_signature(result: Type) -> Signature | None:
    """Keeps only the result of an `ms_abi` declaration, where System V returns such a result in the same place."""
    is_shared = isinstance(result, Scalar) and result.kind not in ("x87", "vector") and result.size <= EIGHTBYTE
    return Signature(result, (), prototyped=False) if is_shared or isinstance(result, Void) else None


def classify(signature: Signature, source: str, vector_bytes: int = SSE_BYTES) -> Prototype | None:
    """`vector_bytes` is the widest vector that the library is known to pass in a register."""
    result = signature.result
    if isinstance(result, Unknown):
        return None
    candidates = _candidates(result, vector_bytes)
    possible = {_results(result, classes) for classes in candidates}
    if isinstance(result, Scalar) and result.size > vector_bytes:
        possible.add(Results(xmm0=SSE_BYTES, xmm1=SSE_BYTES))  # clang without AVX returns a vector in pieces
    # How many arguments the caller may pass before the declared ones: a result in memory adds its address.
    hidden_counts = {1 if classes in (IN_MEMORY, BY_REFERENCE) else 0 for classes in candidates}
    parameters = [_parameter(name, type_) for name, type_ in signature.parameters]
    if hidden_counts == {1}:
        parameters.insert(0, _parameter("result", POINTER))
    if signature.may_take_vtt:
        hidden_counts.add(1)
    types = [type_ for _, type_ in signature.parameters]
    return Prototype(
        results=reduce(widest, possible),
        stack_bytes=_stack_bytes(types, hidden_counts, vector_bytes) if signature.prototyped else None,
        variadic=signature.variadic,
        source=source,
        parameters=tuple(parameters),
        exact=len(possible) == 1,
    )


def _parameter(name: str, type_: Type) -> Parameter:
    if not isinstance(type_, Scalar) or type_.kind == "x87" or type_.kind == "vector" or type_.size > EIGHTBYTE:
        return Parameter(name, "other", type_.size, False)
    return Parameter(name, type_.kind, type_.size, type_.const)


def _results(type_: Type, classes: Classes) -> Results:
    if classes in (IN_MEMORY, BY_REFERENCE):
        return SCALAR  # the address that the caller passed
    if not classes:
        return VOID
    general: list[int] = []
    vector: list[int] = []
    for index, abi_class in enumerate(classes):
        used = min(EIGHTBYTE, 1 << (type_.size - EIGHTBYTE * index - 1).bit_length())
        if abi_class is AbiClass.INTEGER:
            general.append(max(used, 4) if general else used)
        elif abi_class is AbiClass.SSE:
            vector.append(max(used, 4))
        elif abi_class is AbiClass.SSEUP:
            vector[-1] += EIGHTBYTE
    rax, rdx, *_ = *general, 0, 0
    xmm0, xmm1, *_ = *vector, 0, 0
    signed = isinstance(type_, Scalar) and type_.signed and type_.size < 4
    return Results(rax, rdx, xmm0, xmm1, classes.count(AbiClass.X87), signed)


_UsedSoFar = tuple[int, int, int]  # general registers, vector registers, stack bytes


def _stack_bytes(types: Sequence[Type], hidden_counts: set[int], vector_bytes: int) -> int | None:
    # Before version 18, clang miscounts the registers left around these, and splits a pair when one is left.
    may_split = any(
        isinstance(type_, Scalar) and type_.size == 16 and type_.kind in ("integer", "float") for type_ in types
    )
    states: set[_UsedSoFar] = {(count, 0, 0) for count in hidden_counts}
    for type_ in types:
        if isinstance(type_, Unknown) or type_.align > ARGUMENT_ALIGNMENT:
            return None
        deepest: dict[tuple[int, int], int] = {}
        for state, classes in product(states, _argument_candidates(type_, vector_bytes)):
            outcomes = [_place(state, classes, type_.size, type_.align)]
            if may_split and len(classes) == 2 and AbiClass.SSEUP not in classes:
                outcomes.append(_place(_place(state, classes[:1], EIGHTBYTE, 1), classes[1:], EIGHTBYTE, 1))
            for general, vector, stack in outcomes:
                deepest[general, vector] = max(stack, deepest.get((general, vector), 0))
        states = {(*registers, stack) for registers, stack in deepest.items()}
    return max(stack for _, _, stack in states)


def _place(used: _UsedSoFar, classes: Classes, size: int, align: int) -> _UsedSoFar:
    if classes == BY_REFERENCE:
        return _place(used, (AbiClass.INTEGER,), POINTER.size, POINTER.align)
    general, vector, stack = used
    wanted = general + classes.count(AbiClass.INTEGER), vector + classes.count(AbiClass.SSE)
    if (
        classes != IN_MEMORY
        and AbiClass.X87 not in classes
        and wanted[0] <= len(ARGUMENTS)
        and wanted[1] <= VECTOR_ARGUMENTS
    ):
        return *wanted, stack
    return general, vector, _round_up(stack, align) + _round_up(size, EIGHTBYTE)


def _argument_candidates(type_: Type, vector_bytes: int) -> set[Classes]:
    candidates = _candidates(type_, vector_bytes)
    if isinstance(type_, Record) and type_.kind == "union" and type_.fields:
        first = type_.fields[0]
        if not isinstance(first, Bits) and isinstance(first.type, Record) and first.type.size == type_.size:
            candidates |= _candidates(first.type, vector_bytes)  # a transparent union is passed as its first member
    if any(set(classes) == {AbiClass.NONE} for classes in candidates):
        candidates.add(IN_MEMORY)  # before version 8, gcc gave an empty C++ class a stack slot
    return candidates


def _candidates(type_: Type, vector_bytes: int) -> set[Classes]:
    if isinstance(type_, Scalar):
        return {_scalar_classes(type_), IN_MEMORY} if type_.size > vector_bytes else {_scalar_classes(type_)}
    if not isinstance(type_, Record):
        return {()}
    if type_.trivial is False:
        return {BY_REFERENCE}
    return _record_candidates(type_) | (set() if type_.trivial else {BY_REFERENCE})


def _scalar_classes(scalar: Scalar) -> Classes:
    count = _round_up(scalar.size, EIGHTBYTE) // EIGHTBYTE
    if scalar.kind == "x87":
        return (AbiClass.X87,)
    if scalar.kind in ("float", "vector"):
        return (AbiClass.SSE, *[AbiClass.SSEUP] * (count - 1))
    return (AbiClass.INTEGER,) * count


@dataclass(frozen=True)
class _Leaf:
    """A scalar or a bit-field, at its offset in the outermost record."""

    bit_offset: int
    type: Scalar | Bits
    required_align: int  # every compiler passes the record in memory if the offset is not a multiple of this


@dataclass(frozen=True)
class _Layout:
    leaves: frozenset[_Leaf]
    may_be_memory: bool


def _record_candidates(record: Record) -> set[Classes]:
    if record.size > LARGEST_IN_REGISTERS:
        return {IN_MEMORY}
    layout = _flatten(record, 0)
    if layout is None:
        return _every_candidate(record)
    scalars = {leaf.type for leaf in layout.leaves if isinstance(leaf.type, Scalar)}
    has_x87 = any(scalar.kind == "x87" for scalar in scalars)
    if record.kind == "complex" and has_x87:
        return {(AbiClass.X87, AbiClass.X87)}
    if record.size > SSE_BYTES:
        return {IN_MEMORY, *(_scalar_classes(scalar) for scalar in scalars if scalar.size == record.size)}
    if any(leaf.bit_offset // 8 % leaf.required_align for leaf in layout.leaves):
        return {IN_MEMORY}
    if has_x87:
        # Where a long double shares its bytes, the outcome depends on the order in which members are merged.
        alone = all(isinstance(leaf.type, Scalar) or not leaf.type.width for leaf in layout.leaves)
        return (
            {(AbiClass.X87,)} if alone and len(scalars) == 1 and not layout.may_be_memory else _every_candidate(record)
        )
    choices = [set(_classes(layout, start)) for start in range(0, 8 * record.size, 64)]
    candidates = {_without_stray_sseup(classes) for classes in product(*choices)}
    return candidates | {IN_MEMORY} if layout.may_be_memory else candidates


@lru_cache(maxsize=4096)
def _flatten(record: Record, base: int) -> _Layout | None:
    if record.fields is None:
        return None
    leaves = set()
    may_be_memory = False
    for field in record.fields:
        offset = base + field.bit_offset
        if isinstance(field, Bits):
            # In a union gcc counts even a bit-field of no width.
            leaves.add(_Leaf(offset, replace(field, width=field.width or 1) if record.kind == "union" else field, 1))
            may_be_memory |= base % (8 * field.declared_align) != 0
            continue
        member = field.type
        may_be_memory |= offset % (8 * max(member.align, field.declared_align)) != 0
        if isinstance(member, Scalar):
            leaves.add(_Leaf(offset, member, min(member.align, field.declared_align)))
            may_be_memory |= member.kind == "float" and member.size == 16  # clang puts a __float128 member there
        elif isinstance(member, Record) and (inner := _flatten(member, offset)):
            may_be_memory |= inner.may_be_memory
            later_element = record.kind == "array" and field.bit_offset  # gcc looks only at the first
            leaves |= {_Leaf(leaf.bit_offset, leaf.type, 1) for leaf in inner.leaves} if later_element else inner.leaves
        else:
            return None
    return _Layout(frozenset(leaves), may_be_memory)


def _classes(layout: _Layout, start: int) -> Iterator[AbiClass]:
    """The classes that the eightbyte at bit `start` may have."""
    found = set()
    for leaf in layout.leaves:
        width = leaf.type.width if isinstance(leaf.type, Bits) else 8 * leaf.type.size
        if leaf.bit_offset >= start + 64 or leaf.bit_offset + width <= start:
            continue
        if isinstance(leaf.type, Scalar):
            found.add(_scalar_classes(leaf.type)[-1 if leaf.bit_offset < start else 0])
        elif leaf.type.named:
            found.add(AbiClass.INTEGER)
        else:
            yield AbiClass.INTEGER
    yield next(
        (abi_class for abi_class in (AbiClass.INTEGER, AbiClass.SSE, AbiClass.SSEUP) if abi_class in found),
        AbiClass.NONE,
    )


def _without_stray_sseup(classes: Classes) -> Classes:
    return (
        (classes[0], AbiClass.SSE) if classes[1:] == (AbiClass.SSEUP,) and classes[0] is not AbiClass.SSE else classes
    )


def _every_candidate(record: Record) -> set[Classes]:
    candidates = {IN_MEMORY}
    if record.size <= SSE_BYTES:
        count = _round_up(record.size, EIGHTBYTE) // EIGHTBYTE
        candidates.update(product((AbiClass.NONE, AbiClass.INTEGER, AbiClass.SSE), repeat=count))
    if record.size == SSE_BYTES:
        candidates.add((AbiClass.X87,))
    if record.size == SSE_BYTES or record.size == record.align > SSE_BYTES:
        candidates.add(_scalar_classes(Scalar("vector", record.size)))
    return candidates


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
