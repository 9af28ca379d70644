"""From DWARF's type entries to datatypes."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from elftools.dwarf.die import DIE
from zeroize_analysis.elf.structures import decode_name

from . import datatypes
from .datatypes import Bits, Field, Record, Scalar, Type, Unknown, Void

_ALIASES = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type", "DW_TAG_restrict_type")
_POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type", "DW_TAG_rvalue_reference_type")
_RECORDS = ("DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type")
_BOOLEAN, _COMPLEX, _FLOAT, _SIGNED, _SIGNED_CHAR, _UNSIGNED, _UNSIGNED_CHAR, _UTF = 2, 3, 4, 5, 6, 7, 8, 16  # DW_ATE_*
_TRIVIAL_BY_CONVENTION = {4: False, 5: True}  # DW_CC_pass_by_reference and DW_CC_pass_by_value; gcc emits neither


def value(die: DIE, name: str, default: Any = None) -> Any:
    attribute = die.attributes.get(name)
    return default if attribute is None else attribute.value


def text(die: DIE, name: str) -> str:
    return decode_name(value(die, name, b""))


def children(parent: DIE) -> Iterator[DIE]:
    """Like DIE.iter_children, which never ends on a sibling link that points backwards."""
    if not parent.has_children:
        return
    offset, depth = parent.offset + parent.size, 1
    while depth:
        die = parent.cu.get_DIE_from_refaddr(offset)
        offset += die.size
        if die.is_null():
            depth -= 1
            continue
        if depth == 1:
            yield die
        sibling = die.attributes.get("DW_AT_sibling")
        if sibling and sibling.form != "DW_FORM_ref_addr" and die.cu.cu_offset + sibling.value >= offset:
            offset = die.cu.cu_offset + sibling.value
        elif die.has_children:
            depth += 1


class DwarfTypeReader:
    def __init__(self) -> None:
        self._types: dict[DIE, Type] = {}

    def type_of(self, owner: DIE) -> Type:
        if "DW_AT_type" not in owner.attributes:
            return Void()
        die = _target(owner)
        if die is None:
            return Unknown()
        if die not in self._types:
            self._types[die] = self._read(die)
        return self._types[die]

    def _read(self, die: DIE) -> Type:
        size = value(die, "DW_AT_byte_size")
        if die.tag in _ALIASES:
            return self.type_of(die)
        if die.tag in _POINTERS:
            tags = _qualifiers(_target(die))
            if "DW_TAG_subroutine_type" in tags:
                return datatypes.CALLBACK
            return Scalar("pointer", 8, const="DW_TAG_const_type" in tags)
        if die.tag == "DW_TAG_base_type":
            return _base_type(value(die, "DW_AT_encoding"), size, text(die, "DW_AT_name"))
        if die.tag == "DW_TAG_enumeration_type" and size:
            underlying = self.type_of(die)
            return datatypes.integer(size, isinstance(underlying, Scalar) and underlying.signed)
        if die.tag == "DW_TAG_ptr_to_member_type":
            is_method = "DW_TAG_subroutine_type" in _qualifiers(_target(die))
            return datatypes.METHOD_POINTER if is_method else datatypes.POINTER
        if die.tag == "DW_TAG_unspecified_type" and text(die, "DW_AT_name") == "decltype(nullptr)":
            return datatypes.POINTER
        if die.tag == "DW_TAG_array_type":
            element, count = self.type_of(die), prod(map(_count, children(die)))
            if "DW_AT_GNU_vector" in die.attributes:
                return datatypes.vector_of(element, size or element.size * count)
            return datatypes.array_of(element, count)
        if die.tag in _RECORDS and isinstance(size, int) and "DW_AT_declaration" not in die.attributes:
            return self._record(die, size)
        return Unknown()

    def _record(self, die: DIE, size: int) -> Record:
        entries = list(children(die))
        members = [
            entry
            for entry in entries
            if entry.tag in ("DW_TAG_member", "DW_TAG_inheritance") and "DW_AT_declaration" not in entry.attributes
        ]
        types = [self.type_of(member) for member in members]
        trivial = _TRIVIAL_BY_CONVENTION.get(value(die, "DW_AT_calling_convention"))
        if trivial is None:
            trivial = datatypes.triviality(_own_triviality(die, entries), types)
        # Alignment divides the size. Before DWARF 5 an `aligned` attribute may go unrecorded, so no more is known.
        align = size & -size or 1
        if die.cu["version"] >= 5 and Unknown() not in types:
            stated = [value(entry, "DW_AT_alignment", 1) for entry in (die, *members)]
            align = min(align, max(*stated, 1, *(type_.align for type_ in types), *map(_typedef_align, members)))
        found = [_field(member, type_) for member, type_ in zip(members, types, strict=True)]
        fields = [field for field in found if field]
        record = Record(size, align, None, trivial, "union" if die.tag == "DW_TAG_union_type" else "struct")
        return replace(record, fields=(*fields, *_unseen_bits(record, fields))) if len(fields) == len(found) else record


def _target(die: DIE) -> DIE | None:
    attribute = die.attributes.get("DW_AT_type")
    if attribute is None or attribute.form == "DW_FORM_ref_sig8":  # type units are not read
        return None
    return die.get_DIE_from_attribute("DW_AT_type")


def _aliases(die: DIE | None) -> list[DIE]:
    """A type and what it stands for, down to the first that is no typedef or qualifier."""
    if die is None:
        return []
    return [die, *_aliases(_target(die))] if die.tag in _ALIASES else [die]


def _qualifiers(die: DIE | None) -> list[str | int | None]:
    return [alias.tag for alias in _aliases(die)]


def _typedef_align(member: DIE) -> int:
    return max((int(value(alias, "DW_AT_alignment", 1)) for alias in _aliases(_target(member))), default=1)


def _base_type(encoding: int, size: int, name: str) -> Type:
    if encoding in (_BOOLEAN, _SIGNED, _SIGNED_CHAR, _UNSIGNED, _UNSIGNED_CHAR, _UTF):
        return datatypes.integer(size, encoding in (_SIGNED, _SIGNED_CHAR))
    if encoding == _COMPLEX:
        # clang names them all "complex", and then two long doubles look like two __float128s.
        return datatypes.complex_of(_base_type(_FLOAT, size // 2, name))
    if encoding == _FLOAT and size == 16 and ("long double" in name or "Float64x" in name or "float80" in name):
        return Scalar("x87", size)
    if encoding == _FLOAT and (size in (2, 4, 8) or (size == 16 and "loat128" in name)):
        return Scalar("float", size)
    return Unknown()


def _count(subrange: DIE) -> int:
    count = value(subrange, "DW_AT_count")
    upper = value(subrange, "DW_AT_upper_bound")
    if count is None and isinstance(upper, int) and upper < 1 << 62:  # gcc writes the -1 of `[0]` without a sign
        count = upper + 1
    return count if isinstance(count, int) else 0


def _field(member: DIE, type_: Type) -> Field | Bits | None:
    location = value(member, "DW_AT_data_member_location", 0)
    if not isinstance(location, int) or isinstance(type_, Unknown | Void):
        return None
    offset = value(member, "DW_AT_data_bit_offset", 8 * location)
    width = value(member, "DW_AT_bit_size")
    if width is None:
        return Field(offset, type_)
    if (from_top := value(member, "DW_AT_bit_offset")) is not None:
        if from_top >= 1 << 63:  # a negative number, written without a sign
            from_top -= 1 << 64
        offset += 8 * value(member, "DW_AT_byte_size", type_.size) - from_top - width
    return Bits(offset, width, True, type_.align)


def _unseen_bits(record: Record, fields: list[Field | Bits]) -> Iterator[Bits]:
    """DWARF omits bit-fields without a name, so one may be in any gap, an empty one included, and in any union."""
    end = 0
    for field in sorted(fields, key=lambda field: field.bit_offset) if record.kind == "struct" else ():
        if field.bit_offset >= end:
            yield _gap(end, field.bit_offset - end)
        end = max(end, field.bit_offset + (field.width if isinstance(field, Bits) else 8 * field.type.size))
    yield _gap(end, max(8 * record.size - end, 0))


def _gap(offset: int, width: int) -> Bits:
    widest_integer = max((size for size in (2, 4, 8) if 8 * size <= width), default=1)
    return Bits(offset, width, named=False, declared_align=widest_integer)


def _own_triviality(die: DIE, entries: list[DIE]) -> bool | None:
    if any(value(entry, "DW_AT_virtuality") for entry in entries):
        return False
    name = text(die, "DW_AT_name").partition("<")[0]
    for entry in entries:
        if entry.tag == "DW_TAG_subprogram" and text(entry, "DW_AT_name").lstrip("~") in (name, "operator="):
            return None
    return True
