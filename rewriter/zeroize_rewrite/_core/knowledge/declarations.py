"""From libclang's syntax tree to signatures."""

import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from clang import cindex
from clang.cindex import CursorKind, LinkageKind, TypeKind

from . import datatypes
from .classifier import Signature, microsoft_signature
from .datatypes import Bits, Field, Record, Scalar, Type, Unknown, Void


def _values(*kinds: Any) -> frozenset[int]:
    """Kinds are compared by number: the bindings raise an error for any that they have no name for."""
    return frozenset(kind.value for kind in kinds)


_FLOAT16, _BFLOAT16 = 32, 39  # CXTypeKind
_SYSTEM_V = (1, 11)  # CXCallingConv_C and CXCallingConv_X86_64SysV
_MICROSOFT = 10  # CXCallingConv_Win64
_UNSIGNED = range(TypeKind.BOOL.value, TypeKind.UINT128.value + 1)
_SIGNED = range(TypeKind.CHAR_S.value, TypeKind.INT128.value + 1)
_FLOATS = _values(TypeKind.FLOAT, TypeKind.DOUBLE, TypeKind.FLOAT128) | {_FLOAT16, _BFLOAT16}
_POINTERS = _values(TypeKind.POINTER, TypeKind.LVALUEREFERENCE, TypeKind.RVALUEREFERENCE)
_FUNCTION_TYPES = _values(TypeKind.FUNCTIONPROTO, TypeKind.FUNCTIONNOPROTO)
_CLASSES = _values(CursorKind.STRUCT_DECL, CursorKind.CLASS_DECL, CursorKind.UNION_DECL)
_SCOPES = _CLASSES | _values(
    CursorKind.NAMESPACE, CursorKind.LINKAGE_SPEC, CursorKind.UNEXPOSED_DECL, CursorKind.FRIEND_DECL
)
_STRUCTORS = _values(CursorKind.CONSTRUCTOR, CursorKind.DESTRUCTOR)
_METHODS = _STRUCTORS | _values(CursorKind.CXX_METHOD, CursorKind.CONVERSION_FUNCTION)
_FUNCTIONS = _METHODS | _values(CursorKind.FUNCTION_DECL)


def signatures(unit: Any, is_wanted: Callable[[str, str], bool]) -> Iterator[tuple[str, str, Signature | None]]:
    """Linker name, file and signature of each function; no signature where the convention is not System V's."""
    # A later declaration inherits from the earlier ones, and may add parameters or an asm label.
    latest = {cursor.get_usr(): cursor for cursor in _functions(unit.cursor)}
    reader = _ClangTypeReader()
    for cursor in latest.values():
        file = cursor.location.file.name
        for name in _structor_names(cursor) if cursor._kind_id in _STRUCTORS else [cursor.mangled_name]:
            if is_wanted(name, file):
                yield name, file, reader.signature(cursor)


def uninstantiated(unit: Any) -> list[str]:
    """The instances of class templates that functions take or return by value, and that have no layout yet."""
    names = set()
    for cursor in _functions(unit.cursor):
        for written in (cursor.result_type, *(argument.type for argument in cursor.get_arguments())):
            type_ = written.get_canonical()
            if type_._kind_id == TypeKind.RECORD.value and type_.get_size() < 0:
                template = cindex.conf.lib.clang_getSpecializedCursorTemplate(type_.get_declaration())
                if template is not None and template.get_definition() is not None:
                    names.add(type_.spelling)
    return sorted(names)


def _functions(scope: Any) -> Iterator[Any]:
    for cursor in scope.get_children():
        if cursor._kind_id in _SCOPES:
            yield from _functions(cursor)
        elif cursor._kind_id in _FUNCTIONS and cursor.linkage == LinkageKind.EXTERNAL and not _in_template(cursor):
            yield cursor


def _in_template(cursor: Any) -> bool:
    """A member of a template that is defined outside its class has no linker name, and asking for one can crash."""
    templates = _values(CursorKind.CLASS_TEMPLATE, CursorKind.CLASS_TEMPLATE_PARTIAL_SPECIALIZATION)
    while (cursor := cursor.semantic_parent) is not None:
        if cursor._kind_id in templates:
            return True
    return False


class _ClangTypeReader:
    def __init__(self) -> None:
        self._records: dict[int, Type] = {}

    def signature(self, cursor: Any) -> Signature | None:
        function = cursor.type.get_canonical()
        convention = _libclang().clang_getFunctionTypeCallingConv(function)
        if convention not in (*_SYSTEM_V, _MICROSOFT) or "no_caller_saved" in function.spelling:
            return None
        result = self.read(function.get_result())
        if convention == _MICROSOFT:
            return microsoft_signature(result)
        if function._kind_id != TypeKind.FUNCTIONPROTO.value:
            return Signature(result, (), prototyped=False)
        names = [argument.spelling for argument in cursor.get_arguments()]
        count = cindex.conf.lib.clang_getNumArgTypes(function)
        types = [self.read(cindex.conf.lib.clang_getArgType(function, index)) for index in range(count)]
        parameters = list(zip(names + [""] * count, types, strict=False))
        if cursor._kind_id in _METHODS and not cursor.is_static_method():
            parameters.insert(0, ("this", Scalar("pointer", 8, const=cursor.is_const_method())))
        derived = cursor._kind_id in _STRUCTORS and _has_base(cursor.semantic_parent)
        return Signature(result, parameters, function.is_function_variadic(), may_take_vtt=derived)

    def read(self, written: Any) -> Type:
        type_ = written.get_canonical()
        kind = type_._kind_id
        if kind == TypeKind.VOID.value:
            return Void()
        if kind in _POINTERS:
            target = type_.get_pointee()
            if target._kind_id in _FUNCTION_TYPES:
                return datatypes.CALLBACK
            return Scalar("pointer", 8, const=target.is_const_qualified())
        if kind in _SIGNED or kind in _UNSIGNED:
            return datatypes.integer(type_.get_size(), kind in _SIGNED)
        if kind in _FLOATS:
            return Scalar("float", type_.get_size())
        if kind == TypeKind.LONGDOUBLE.value:
            return Scalar("x87", 16)
        if kind == TypeKind.ENUM.value and type_.get_size() > 0:
            return self.read(type_.get_declaration().enum_type)
        if kind == TypeKind.COMPLEX.value:
            return datatypes.complex_of(self.read(type_.element_type))
        if kind in _values(TypeKind.VECTOR, TypeKind.EXTVECTOR):
            return datatypes.vector_of(self.read(type_.element_type), type_.get_size())
        if kind in _values(TypeKind.CONSTANTARRAY, TypeKind.INCOMPLETEARRAY):
            return datatypes.array_of(self.read(type_.get_array_element_type()), type_.get_array_size())
        if kind in _values(TypeKind.NULLPTR, TypeKind.MEMBERPOINTER):
            return datatypes.POINTER if type_.get_size() == 8 else datatypes.METHOD_POINTER
        if kind == TypeKind.RECORD.value and type_.get_size() >= 0:
            identity = type_.data[0]
            if identity not in self._records:
                self._records[identity] = self._record(type_)
            return self._records[identity]
        return Unknown()

    def _record(self, type_: Any) -> Record:
        declaration = type_.get_declaration()
        fields = tuple(self._field(cursor) for cursor in type_.get_fields())
        # libclang shows the members of a template, not those of its instances, and never the offset of a base.
        template = cindex.conf.lib.clang_getSpecializedCursorTemplate(declaration)
        bodies = [declaration] if template is None else [declaration, template.get_definition()]
        members_are_hidden = any(body is None or not list(body.get_children()) for body in bodies[1:])
        if members_are_hidden or any(map(_has_base, bodies)):
            return Record(type_.get_size(), type_.get_align(), None, True if type_.is_pod() and not template else None)
        verdicts = {_own_triviality(body) for body in bodies}
        own = verdicts.pop() if len(verdicts) == 1 else None
        trivial = datatypes.triviality(own, [field.type for field in fields if isinstance(field, Field)])
        is_union = declaration._kind_id == CursorKind.UNION_DECL.value
        return Record(type_.get_size(), type_.get_align(), fields, trivial, "union" if is_union else "struct")

    def _field(self, cursor: Any) -> Field | Bits:
        offset, align = cursor.get_field_offsetof(), max(cursor.type.get_align(), 1)
        if cursor.is_bitfield():
            return Bits(offset, cursor.get_bitfield_width(), cursor.spelling.isidentifier(), align)
        return Field(offset, self.read(cursor.type), align)


def _has_base(declaration: Any) -> bool:
    return any(child._kind_id == CursorKind.CXX_BASE_SPECIFIER.value for child in declaration.get_children())


def _own_triviality(declaration: Any) -> bool | None:
    children = list(declaration.get_children())
    methods = [child for child in children if child._kind_id in _METHODS]
    if any(method.is_virtual_method() for method in methods):
        return False
    special = [
        method
        for method in methods
        if method._kind_id == CursorKind.DESTRUCTOR.value
        or method.is_copy_constructor()
        or method.is_move_constructor()
    ]
    if any(not method.is_default_method() and not method.is_deleted_method() for method in special):
        # One attribute, trivial_abi, makes clang pass such a class by value after all.
        return None if any(child._kind_id == CursorKind.UNEXPOSED_ATTR.value for child in children) else False
    # These can leave a class with no way to be copied, and then it is passed by reference too.
    return None if special or any(method.is_move_assignment_operator_method() for method in methods) else True


class _ClangString(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("flags", ctypes.c_uint))


class _ClangStringSet(ctypes.Structure):
    _fields_ = (("strings", ctypes.POINTER(_ClangString)), ("count", ctypes.c_uint))


@cache
def _libclang() -> ctypes.CDLL:
    """The functions of libclang that its bindings leave out."""
    library = ctypes.CDLL(cindex.conf.get_filename())
    library.clang_getFunctionTypeCallingConv.argtypes = [cindex.Type]
    library.clang_Cursor_getCXXManglings.argtypes = [cindex.Cursor]
    library.clang_Cursor_getCXXManglings.restype = ctypes.POINTER(_ClangStringSet)
    library.clang_getCString.argtypes = [_ClangString]
    library.clang_getCString.restype = ctypes.c_char_p
    return library


def _structor_names(cursor: Any) -> list[str]:
    """A constructor or destructor has up to three linker names."""
    library = _libclang()
    found = library.clang_Cursor_getCXXManglings(cursor)
    names = [library.clang_getCString(string).decode() for string in found.contents.strings[: found.contents.count]]
    library.clang_disposeStringSet(found)
    return names
