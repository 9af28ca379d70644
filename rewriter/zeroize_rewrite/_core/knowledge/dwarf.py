"""Prototypes from DWARF."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from elftools.dwarf.compileunit import CompileUnit
from elftools.dwarf.die import DIE
from elftools.dwarf.dwarf_expr import DWARFExprOp, DWARFExprParser
from elftools.dwarf.dwarfinfo import DWARFInfo
from elftools.dwarf.locationlists import LocationEntry, LocationExpr, LocationParser
from elftools.dwarf.ranges import BaseAddressEntry
from elftools.elf.elffile import ELFFile
from zeroize_analysis.elf.structures import decode_name
from zeroize_patches.x86_64.abi import ANYTHING

from zeroize_rewrite._errors import InputError

from .classifier import Signature, classify, microsoft_signature
from .datatypes import Record, Scalar, Void
from .debug_files import find_debug_file, load_dwarf, section_bytes
from .dwarf_types import DwarfTypeReader, children, text, value
from .prototype import Prototype, superset

_C = {0x01, 0x02, 0x0C, 0x1D, 0x2C}  # DW_LANG_C89, C, C99, C11 and C17
_CXX = {0x04, 0x19, 0x1A, 0x21, 0x2A, 0x2B}  # DW_LANG_C_plus_plus, and its versions 03 to 20
_NORMAL_CONVENTION = 1  # DW_CC_normal
_MICROSOFT_CONVENTION = 0xC1  # DW_CC_LLVM_Win64
_TYPED = ("DW_TAG_base_type", "DW_TAG_pointer_type")  # only a unit with full debug information has these
_OTHER_ABI_OPTIONS = re.compile(
    r"-mabi=ms|-mlong-double-(64|128)|-fpcc-struct-return|-fcall-(saved|used)|-mno-80387|-msoft-float|-mno-fp-ret"
)
_FRAME_BASE_IS_CFA = [0x9C]  # DW_OP_call_frame_cfa
_NEVER_FIRST = ("DW_OP_reg1", "DW_OP_reg2", "DW_OP_reg8", "DW_OP_reg9")  # rdx, rcx, r8, r9
_PSABI_ONLY = ("DW_OP_reg4", "DW_OP_reg5", *(f"DW_OP_reg{17 + n}" for n in range(8)))  # rsi, rdi, xmm0 to xmm7
_FUNCTION_SYMBOLS = (0, 2)  # STT_NOTYPE and STT_FUNC
# A function keeps its convention under these suffixes, but not under others such as .isra, .constprop and .part.
_RENAMED = re.compile(r"(\.(localalias|lto_priv|llvm|__uniq)(\.\d+)?)+$")
_STRUCTOR_VARIANT = re.compile(r"(?<=[CD])[1245](?=[EI])")


@dataclass(frozen=True)
class _Definition:
    name: str
    addresses: tuple[int, ...]
    prototype: Prototype | None


def read_dwarf(library: Path) -> dict[int, Prototype]:
    """Prototypes by function address, from DWARF in the library or in its separate debug file."""
    try:
        with ExitStack() as files:
            elf = find_debug_file(library, files)
            if elf is None:
                return {}
            reader = _FunctionReader(load_dwarf(elf, files), f"DWARF in {Path(elf.stream.name).name}")
            return _by_address(list(reader.definitions()), _symbols(elf))
    except InputError:
        raise
    except Exception as error:  # on a damaged file pyelftools raises nearly any kind, assertions included
        cause = f"{type(error).__name__}: {error}"[:200]
        raise InputError(f"cannot read the DWARF of {str(library)!r}: {cause!r}") from None


def _by_address(definitions: list[_Definition], symbols: dict[int, set[str]]) -> dict[int, Prototype]:
    """Match DWARF against the symbol table, because DWARF alone misleads in two ways.

    A clone is described with the types of the function that it came from. And where a linker folds identical code,
    it may leave the address on only one of the functions, whose type need not be that of the others.
    """
    placed, unplaced = defaultdict(list), defaultdict(list)
    for definition in definitions:
        addresses = [address for address in definition.addresses if address in symbols]
        for address in addresses:
            placed[address].append(definition)
        if not addresses:
            unplaced[_without_variant(definition.name)].append(definition)
    prototypes = {}
    for address, here in placed.items():
        names = {_without_variant(name) for name in symbols[address]}
        if any("." in name for name in names):
            continue
        # gcc gives a static C++ function no linkage name, so a lone symbol is believed without comparing.
        others = names - {_without_variant(definition.name) for definition in here} if len(names) > 1 else set()
        sharing = here + [definition for name in sorted(others) for definition in unplaced[name]]
        known = [definition.prototype for definition in sharing if definition.prototype]
        if len(known) == len(sharing) and all(unplaced[name] for name in others):
            prototypes[address] = reduce(superset, known)
    return prototypes


def _without_variant(name: str) -> str:
    name = _RENAMED.sub("", name)
    return _STRUCTOR_VARIANT.sub("", name) if name.startswith("_Z") else name


def _symbols(elf: ELFFile) -> dict[int, set[str]]:
    table, strings = section_bytes(elf, ".symtab"), section_bytes(elf, ".strtab")
    if not table:
        table, strings = section_bytes(elf, ".dynsym"), section_bytes(elf, ".dynstr")
    names = defaultdict(set)
    for start, info, _, section, address, _ in struct.iter_unpack("<IBBHQQ", table):
        if section and address and info & 0xF in _FUNCTION_SYMBOLS:
            name = decode_name(strings[start : strings.index(0, start)])
            if "@" not in name:  # .symver adds a second name to a function that keeps its own
                names[address].add(name)
    return dict(names)


class _FunctionReader:
    def __init__(self, dwarf: DWARFInfo, source: str) -> None:
        self._dwarf = dwarf
        self._source = source
        self._types = DwarfTypeReader()
        self._ranges = dwarf.range_lists()
        self._locations = LocationParser(dwarf.location_lists())
        self._has_types: dict[DIE, bool] = {}

    def definitions(self) -> Iterator[_Definition]:
        for unit in self._dwarf.iter_CUs():
            if _follows_psabi(unit.get_top_DIE()):
                for die in _subprograms(unit.get_top_DIE()):
                    chain = _origins(die)
                    names = [text(link, key) for key in ("DW_AT_linkage_name", "DW_AT_name") for link in chain]
                    name = next(filter(None, names), "")
                    yield _Definition(name, tuple(self._addresses(die)), self._prototype(chain))

    def _addresses(self, die: DIE) -> Iterator[int]:
        if "DW_AT_low_pc" in die.attributes:
            yield value(die, "DW_AT_low_pc")
        elif "DW_AT_ranges" in die.attributes and self._ranges and isinstance(die.cu, CompileUnit):
            # Which range is the entry is left to the symbols: the others are named like `f.cold`.
            base = value(die.cu.get_top_DIE(), "DW_AT_low_pc", 0)
            for entry in self._ranges.get_range_list_at_offset(value(die, "DW_AT_ranges"), cu=die.cu):
                if isinstance(entry, BaseAddressEntry):
                    base = entry.base_address
                else:
                    yield entry.begin_offset + (0 if entry.is_absolute else base)

    def _prototype(self, chain: list[DIE]) -> Prototype | None:
        units = [link.cu.get_top_DIE() for link in chain]
        if not all(map(_follows_psabi, units)) or not all(map(_is_ordinary, chain)):
            return None
        typed = next((link for link in chain if "DW_AT_type" in link.attributes), None)
        prototyped = any(value(link, "DW_AT_prototyped") for link in chain)
        # With -g1 every function looks void. A thunk of clang's does too, and has no name.
        if not (typed or prototyped or self._unit_has_types(units[-1])) or not text(chain[-1], "DW_AT_name"):
            return None
        result = self._types.type_of(typed) if typed else Void()
        if any(value(unit, "DW_AT_language") in _CXX for unit in units):
            prototyped = not _may_omit_parameters(chain)
        candidates = []
        for link in chain:
            if "DW_AT_abstract_origin" not in link.attributes:  # such an instance may drop or reorder parameters
                entries = list(_parameters(link))
                fixed = [_origins(entry)[-1] for entry in entries if entry.tag == "DW_TAG_formal_parameter"]
                parameters = [(text(entry, "DW_AT_name"), self._types.type_of(entry)) for entry in fixed]
                signature = Signature(result, parameters, len(fixed) < len(entries), prototyped)
                if (candidate := classify(signature, self._source)) is None:
                    return None
                candidates.append(candidate)
        prototype = reduce(superset, candidates)
        is_declared = any(value(link, "DW_AT_calling_convention") == _MICROSOFT_CONVENTION for link in chain)
        if is_declared or self._looks_microsoft(chain[0], prototype):
            reduced = microsoft_signature(result)
            return classify(reduced, self._source) if reduced else None
        if self._may_hide_microsoft(chain[0]):
            return replace(prototype, if_microsoft=prototype.results if microsoft_signature(result) else ANYTHING)
        return prototype

    def _unit_has_types(self, unit: DIE) -> bool:
        if unit not in self._has_types:
            self._has_types[unit] = any(child.tag in _TYPED for child in children(unit))
        return self._has_types[unit]

    def _looks_microsoft(self, die: DIE, prototype: Prototype) -> bool:
        """gcc does not record `ms_abi`, but it does record where the parameters are when the function starts."""
        if not _is_from_gcc(die):
            return False
        first = self._first_in_general_register(die)
        for entry in _parameters(die):
            attribute = entry.attributes.get("DW_AT_location")
            is_first = _origins(entry)[-1] is first
            if attribute is None or not (is_first or attribute.form == "DW_FORM_exprloc"):
                continue
            for operation in self._first_operation(die, entry):
                if is_first and operation.op_name in _NEVER_FIRST:
                    return True
                in_frame = operation.op_name == "DW_OP_fbreg" and value(die, "DW_AT_frame_base") == _FRAME_BASE_IS_CFA
                if in_frame and prototype.stack_bytes is not None and operation.args[0] >= prototype.stack_bytes:
                    return True
        return False

    def _may_hide_microsoft(self, die: DIE) -> bool:
        """Whether no parameter shows the convention. `ms_abi` passes no struct in a vector register, rsi or rdi."""
        if not _is_from_gcc(die) or self._first_in_general_register(die) is not None:
            return False
        records = (each for each in _parameters(die) if isinstance(self._types.type_of(_origins(each)[-1]), Record))
        return not any(step.op_name in _PSABI_ONLY for each in records for step in self._first_operation(die, each))

    def _first_operation(self, function: DIE, parameter: DIE) -> list[DWARFExprOp]:
        """Of the expression for where the parameter is at first, if there is one."""
        if (attribute := parameter.attributes.get("DW_AT_location")) is None:
            return []
        location = self._locations.parse_from_attribute(attribute, function.cu["version"], parameter)
        places = [location] if isinstance(location, LocationExpr) else location
        expression = next((place.loc_expr for place in places if isinstance(place, LocationExpr | LocationEntry)), [])
        return DWARFExprParser(function.cu.structs).parse_expr(expression)[:1]

    def _first_in_general_register(self, die: DIE) -> DIE | None:
        """The parameter that the psABI puts in rdi, or in rsi behind the address of a result."""
        declared = next(link for link in _origins(die) if "DW_AT_abstract_origin" not in link.attributes)
        for entry in _parameters(declared):
            type_ = self._types.type_of(entry)
            if not isinstance(type_, Scalar):
                break
            if type_.kind in ("integer", "pointer", "callback"):
                return entry
        return None


def _follows_psabi(unit: DIE) -> bool:
    known_language = value(unit, "DW_AT_language") in _C | _CXX or unit.tag == "DW_TAG_partial_unit"
    return known_language and not _OTHER_ABI_OPTIONS.search(text(unit, "DW_AT_producer"))


def _is_from_gcc(die: DIE) -> bool:
    return text(die.cu.get_top_DIE(), "DW_AT_producer").startswith("GNU")


def _is_ordinary(die: DIE) -> bool:
    made_up = "DW_AT_trampoline" in die.attributes or value(die, "DW_AT_artificial")
    convention = value(die, "DW_AT_calling_convention", _NORMAL_CONVENTION)
    return not made_up and convention in (_NORMAL_CONVENTION, _MICROSOFT_CONVENTION)


def _may_omit_parameters(chain: list[DIE]) -> bool:
    """At -O0 clang leaves an unused class passed by invisible reference out of a definition's parameters."""
    optimized = any(key in chain[0].attributes for key in ("DW_AT_call_all_calls", "DW_AT_GNU_all_call_sites"))
    return not (_is_from_gcc(chain[0]) or optimized or "DW_AT_declaration" in chain[-1].attributes)


def _subprograms(scope: DIE) -> Iterator[DIE]:
    for die in children(scope):
        if die.tag == "DW_TAG_namespace":
            yield from _subprograms(die)
        elif die.tag == "DW_TAG_subprogram" and ("DW_AT_low_pc" in die.attributes or "DW_AT_ranges" in die.attributes):
            yield die


def _origins(die: DIE) -> list[DIE]:
    """Gives an entry, then each that it takes attributes from. A cycle ends in a RecursionError."""
    for key in ("DW_AT_abstract_origin", "DW_AT_specification"):
        if key in die.attributes:
            return [die, *_origins(die.get_DIE_from_attribute(key))]
    return [die]


def _parameters(function: DIE) -> Iterator[DIE]:
    for die in children(function):
        if die.tag == "DW_TAG_GNU_formal_parameter_pack":
            yield from _parameters(die)
        elif die.tag in ("DW_TAG_formal_parameter", "DW_TAG_unspecified_parameters"):
            yield die
