"""A module for glibc's LD_AUDIT interface, which makes the loader open a copy in place of a library.

It is compared afresh at each load, so a process started after a vendor's update gets the update. Paths of copies are
relative to a folder that the module finds in LD_AUDIT, so the folder can be moved.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zeroize_patches.x86_64.assembler import Assembly
from zeroize_patches.x86_64.linkage import Module, text
from zeroize_patches.x86_64.system import (
    ACCESS,
    CLOSE,
    MMAP,
    MUNMAP,
    O_CLOEXEC,
    OPEN,
    READLINK,
    STAT,
    SYSCALL_FAILED,
    keeping,
)

from . import restart
from .restart import L_LD, L_NAME

# glibc puts the processor's name for $PLATFORM, so a 32-bit child gets another file. musl takes it as it is.
PLACE = "loader/$PLATFORM"
FILE_NAME = "zeroize-copies.so"
MUSL_WRAPPERS = {"dlopen": "open_copy"}
LONGEST_ENTRY = 254  # glibc passes over a longer one in LD_AUDIT

_PATH_MAX = 4096 + 256  # the kernel's limit, and room for the folder to be moved to a longer path
_STAT_BYTES, _DEVICE, _INODE, _SIZE = 144, 0, 8, 48
_R_OK, _PROT_READ, _PRIVATE_POPULATED = 4, 1, 0x8002
_SLASH, _COLON = ord("/"), ord(":")
# The loader's pointers to a file's dynamic entries, by tag. They are private to it, so their place is checked.
_L_INFO, _DT_STRTAB, _DT_BIND_NOW, _LONGEST_DYNAMIC = 64, 5, 24, 1 << 16
_FOLDER_VARIABLES = {"folder": _PATH_MAX, **restart.VARIABLES}


class KnownFile(NamedTuple):
    path: bytes
    size: int


@dataclass(frozen=True)
class Substitution:
    """`copy` stands in for every path to the stock file, while that has the same bytes as `kept`."""

    stock: KnownFile
    copy: bytes
    kept: bytes | None = None
    name: bytes | None = None  # and for this bare name, wherever a search for it would lead


def assemble(substitutions: Sequence[Substitution], marker: bytes, bound_now: Sequence[KnownFile]) -> Module:
    """`marker` is a file that only this module's folder has. The files of `bound_now` are not bound lazily."""
    assembly = Assembly()
    parts = _search(substitutions), _origin(), _opened(bound_now), restart.routines()
    for source in (*parts, *_shared(substitutions, marker)):
        assembly.add(source)
    exports = "la_version", "la_objsearch", "la_objopen", "la_activity"
    variables = {**_FOLDER_VARIABLES, "asked": 8, "given": 8, "expanded": 2 * _PATH_MAX, "answer": 2 * _PATH_MAX}
    return Module(assembly, exports, constructor="find_folder", variables=variables)


def assemble_for_musl(substitutions: Sequence[Substitution], marker: bytes) -> Module:
    """musl has no LD_AUDIT. Its dlopen does not ask who called it, so a preloaded library can wrap that instead."""
    enter, leave = keeping("rbx", "rbp", room=_PATH_MAX)
    assembly = Assembly()
    assembly.add(f"""
    .routine open_copy
        {enter}
        mov rbx, rdi
        mov ebp, esi
        test rdi, rdi
        je @open_copy.open
        mov rsi, rsp
        call @find_copy
        test rax, rax
        cmovne rbx, rax
    open_copy.open:
        mov rdi, rbx
        mov esi, ebp
        call qword ptr [rip + @slot.dlopen]
        {leave}
        ret

    .routine find_folder_in_environ
        mov rdx, qword ptr [rip + @slot.environ]
        mov rdx, qword ptr [rdx]
        jmp @find_folder
    """)
    for source in _shared(substitutions, marker):
        assembly.add(source)
    imports = {"slot.environ": "environ"}
    return Module(assembly, (), imports, constructor="find_folder_in_environ", variables=_FOLDER_VARIABLES)


def _shared(substitutions: Sequence[Substitution], marker: bytes) -> list[str]:
    return [_find_folder(marker), _find_copy(substitutions), _files(), _STRINGS]


def _search(substitutions: Sequence[Substitution]) -> str:
    enter, leave = keeping("rbx", "rbp", "r12")
    named = {number: each.name for number, each in enumerate(substitutions) if each.name}
    by_name = "".join(
        f"""
        mov rdi, rbx
        lea rsi, [rip + @name.{number}]
        mov ecx, {len(name) + 1}
        repe cmpsb byte ptr [rsi], byte ptr [rdi]
        lea rsi, [rip + @copy.{number}]
        je @la_objsearch.named
        """
        for number, name in named.items()
    )
    return f"""
    .routine la_version
        endbr64
        mov eax, 1
        ret

    .routine la_objsearch               ; the loader takes the path that this returns for the one in rdi
        endbr64
        {enter}
        mov rbx, rdi
        mov r12, qword ptr [rsi]        ; the file that asks
        mov qword ptr [rip + @given], 0
        lea rbp, [rip + @answer]
        add rbp, {_PATH_MAX}
        {by_name}
        mov rdi, rbx
        mov rsi, r12
        call @expand_origin
        mov r12, rax
        mov rdi, rax
        mov rsi, rbp
        call @find_copy
        test rax, rax
        je @la_objsearch.done
        mov rbx, rbp
        mov rdi, r12
        call @length
        mov r8, rax
        mov rdi, rbp
        call @length
    la_objsearch.lengthen:              ; so that la_objopen has room to write the path that was asked for over it
        dec rbp
        mov byte ptr [rbp], {_SLASH}
        inc rax
        cmp rax, r8
        cmovbe rbx, rbp
        jb @la_objsearch.lengthen
        mov qword ptr [rip + @asked], r12
        mov qword ptr [rip + @given], rbx
        jmp @la_objsearch.done
    la_objsearch.named:
        mov rdi, rbp
        call @in_folder
        cmove rbx, rbp
    la_objsearch.done:
        mov rax, rbx
        {leave}
        ret
        {"".join(text(f"name.{number}", name) for number, name in named.items())}
    """


def _origin() -> str:
    tokens = {"plain": b"$ORIGIN/", "braced": b"${ORIGIN}/"}
    match = "".join(
        f"""
        mov rdi, rax
        lea rsi, [rip + @origin.{name}]
        mov ecx, {len(token)}
        repe cmpsb byte ptr [rsi], byte ptr [rdi]
        je @expand_origin.expand
        """
        for name, token in tokens.items()
    )
    return f"""
    .routine expand_origin              ; the path in rdi, as the loader will read it for the file in rsi
        mov r8, rsi
        mov rax, rdi
        {match}
        ret
    expand_origin.expand:
        mov r8, qword ptr [r8 + {L_NAME}]
        mov r9, rax
        mov r10, rdi
        call @length
        cmp rax, {_PATH_MAX}
        jae @expand_origin.unchanged
        lea rdi, [rip + @expanded]
        cmp byte ptr [r8], 0
        je @expand_origin.program
        mov rsi, r8
        call @append
        jmp @expand_origin.cut
    expand_origin.program:
        mov rsi, rdi
        lea rdi, [rip + @own_program]
        mov edx, {_PATH_MAX - 1}
        mov eax, {READLINK}
        syscall
        test rax, rax
        jle @expand_origin.unchanged
        lea rdi, [rsi + rax]
    expand_origin.cut:
        lea rax, [rip + @expanded]
        cmp rdi, rax
        je @expand_origin.join
        dec rdi
        cmp byte ptr [rdi], {_SLASH}
        jne @expand_origin.cut
        inc rdi
    expand_origin.join:
        mov rsi, r10
        call @append
        lea r9, [rip + @expanded]
    expand_origin.unchanged:
        mov rax, r9
        ret
        {"".join(text(f"origin.{name}", token) for name, token in tokens.items())}
        {text("own_program", b"/proc/self/exe")}
    """


def _opened(bound_now: Sequence[KnownFile]) -> str:
    enter, leave = keeping("rbx", "r12", "r13", "r14")
    match = "".join(
        f"{_is_known(f'bound.{number}', file.size)}\nje @la_objopen.bind" for number, file in enumerate(bound_now)
    )
    return f"""
    .routine la_objopen                 ; the file in rdi is mapped, and not yet relocated
        endbr64
        {enter}
        mov rbx, rdi
        call @check_tls
        mov rdi, qword ptr [rip + @given]
        test rdi, rdi
        je @la_objopen.named
        mov qword ptr [rip + @given], 0
        mov rsi, rdi
        call @length
        lea rcx, [rax + 1]
        mov rdi, qword ptr [rbx + {L_NAME}]
        repe cmpsb byte ptr [rsi], byte ptr [rdi]
        jne @la_objopen.named
        mov rdi, qword ptr [rbx + {L_NAME}]
        mov rsi, qword ptr [rip + @asked]
        call @append                    ; a library that asks dladdr where it is must still find its own files
    la_objopen.named:
        mov rdi, qword ptr [rbx + {L_NAME}]
        lea rax, [rip + @own_program]
        cmp byte ptr [rdi], 0
        cmove rdi, rax
        call @identify_as_known
        {match}
        jmp @la_objopen.done
    la_objopen.bind:                    ; any pointer here means DT_BIND_NOW
        mov rax, qword ptr [rbx + {_L_INFO + 8 * _DT_STRTAB}]
        mov rcx, rax
        sub rcx, qword ptr [rbx + {L_LD}]
        cmp rcx, {_LONGEST_DYNAMIC}
        jae @la_objopen.done
        cmp qword ptr [rax], {_DT_STRTAB}
        jne @la_objopen.done
        mov qword ptr [rbx + {_L_INFO + 8 * _DT_BIND_NOW}], rax
    la_objopen.done:
        xor eax, eax                    ; no call of this file is to be audited
        {leave}
        ret
        {"".join(text(f"bound.{number}", file.path) for number, file in enumerate(bound_now))}
    """


def _is_known(label: str, size: int) -> str:
    """Sets ZF if the file in r12 to r14 is the one at this path."""
    return f"\nlea rdi, [rip + @{label}]\nmov rax, {size}\ncall @is_known_file"


def _find_copy(substitutions: Sequence[Substitution]) -> str:
    def check(number: int, each: Substitution) -> str:
        unchanged = f"""
        mov rdi, rbp
        lea rsi, [rip + @kept.{number}]
        call @in_folder
        jne @find_copy.not_{number}
        mov rdi, rbx
        mov rsi, rbp
        mov rdx, r12
        call @has_same_bytes
        jne @find_copy.not_{number}
        """
        return f"""
        {_is_known(f"stock.{number}", each.stock.size)}
        jne @find_copy.not_{number}
        {unchanged if each.kept else ""}
        mov rdi, rbp
        lea rsi, [rip + @copy.{number}]
        call @in_folder
        je @find_copy.done
    find_copy.not_{number}:
        """

    enter, leave = keeping("rbx", "rbp", "r12", "r13", "r14")
    paths = (
        text(f"stock.{number}", each.stock.path)
        + text(f"copy.{number}", b"/" + each.copy)
        + text(f"kept.{number}", b"/" + (each.kept or b""))
        for number, each in enumerate(substitutions)
    )
    return f"""
    .routine find_copy                  ; for the path in rdi: the copy's path, written at rsi, or 0
        {enter}
        mov rbx, rdi
        mov rbp, rsi
        call @is_path                   ; a bare name is not a file in the current folder
        jne @find_copy.none
        call @identify_as_known
        {"".join(check(number, each) for number, each in enumerate(substitutions))}
    find_copy.none:
        xor ebp, ebp
    find_copy.done:
        mov rax, rbp
        {leave}
        ret
        {"".join(paths)}
    """


def _find_folder(marker: bytes) -> str:
    variable, ending = b"LD_AUDIT=", f"/{PLACE}/{FILE_NAME}".encode()
    enter, leave = keeping("rbx", "rbp", room=_PATH_MAX)
    return f"""
    .routine find_folder                ; in the environment at rdx, which the program may later write over
        endbr64
        {enter}
        mov qword ptr [rip + @arguments], rsi
        mov qword ptr [rip + @environment], rdx
    find_folder.variable:
        mov rdi, qword ptr [rdx]
        add rdx, 8
        test rdi, rdi
        je @find_folder.done
        lea rsi, [rip + @find_folder.name]
        mov ecx, {len(variable)}
        repe cmpsb byte ptr [rsi], byte ptr [rdi]
        jne @find_folder.variable
        mov qword ptr [rip + @audit_list], rdi
        mov rbx, rdi
    find_folder.entry:
        mov rbp, rbx
    find_folder.letter:
        movzx eax, byte ptr [rbx]
        inc rbx
        test eax, eax
        je @find_folder.try
        cmp eax, {_COLON}
        jne @find_folder.letter
    find_folder.try:
        lea rcx, [rbx - {len(ending) + 1}]
        sub rcx, rbp
        cmp rcx, {LONGEST_ENTRY}
        ja @find_folder.next
        lea rdi, [rip + @folder]
        mov rsi, rbp
        rep movsb byte ptr [rdi], byte ptr [rsi]
        mov byte ptr [rdi], 0
        mov rdi, rsp
        lea rsi, [rip + @find_folder.marker]
        call @in_folder
        je @find_folder.done
        mov byte ptr [rip + @folder], 0
    find_folder.next:
        cmp byte ptr [rbx - 1], 0
        jne @find_folder.entry
    find_folder.done:
        {leave}
        ret
        {text("find_folder.name", variable)}
        {text("find_folder.marker", b"/" + marker)}

    .routine in_folder                  ; writes at rdi the folder's path and then rsi. ZF if that file can be read.
        mov r8, rdi
        mov r9, rsi
        lea rsi, [rip + @folder]
        cmp byte ptr [rsi], {_SLASH}
        jne @in_folder.done
        call @append
        mov rsi, r9
        call @append
        mov rdi, r8
        mov esi, {_R_OK}
        mov eax, {ACCESS}
        syscall
        test eax, eax
    in_folder.done:
        ret
    """


def _files() -> str:
    enter, leave = keeping("rbx", "rbp", "r12", "r13")
    return f"""
    .routine identify                   ; the file at the path in rdi: its size or -1, and its device and inode
        sub rsp, {_STAT_BYTES}
        .cfa rsp, {_STAT_BYTES + 8}
        mov rsi, rsp
        mov eax, {STAT}
        syscall
        test eax, eax
        mov rax, -1
        cmove rax, qword ptr [rsp + {_SIZE}]
        mov rdx, qword ptr [rsp + {_DEVICE}]
        mov rcx, qword ptr [rsp + {_INODE}]
        add rsp, {_STAT_BYTES}
        .cfa rsp, 8
        ret

    .routine identify_as_known          ; the same, in r12 to r14
        call @identify
        mov r12, rax
        mov r13, rdx
        mov r14, rcx
        ret

    .routine is_known_file              ; ZF if the file in r12 to r14 has the size in rax and is at the path in rdi
        cmp rax, r12
        jne @is_known_file.done
        call @identify
        xor rax, r12
        xor rdx, r13
        xor rcx, r14
        or rax, rdx
        or rax, rcx
    is_known_file.done:
        ret

    .routine has_same_bytes             ; ZF if the files at the paths in rdi and rsi, of rdx bytes, have
        {enter}
        mov rbp, rsi
        mov r12, rdx
        mov r13d, 1
        call @map_file
        mov rbx, rax
        mov rdi, rbp
        call @map_file
        mov rbp, rax
        test rbx, rbx
        je @has_same_bytes.unmap
        test rbp, rbp
        je @has_same_bytes.unmap
        xor ecx, ecx
        xor r13d, r13d
    has_same_bytes.word:                ; a mapping ends in zeros, so the last word is whole
        mov rax, qword ptr [rbx + rcx]
        xor rax, qword ptr [rbp + rcx]
        or r13, rax
        add rcx, 8
        cmp rcx, r12
        jb @has_same_bytes.word
    has_same_bytes.unmap:
        mov rdi, rbx
        call @unmap_file
        mov rdi, rbp
        call @unmap_file
        mov rax, r13
        {leave}
        test rax, rax
        ret

    .routine map_file                   ; the one at the path in rdi, if it has r12 bytes; or 0
        call @identify
        cmp rax, r12
        jne @map_file.failed
        mov esi, {O_CLOEXEC}
        mov eax, {OPEN}
        syscall
        test rax, rax
        js @map_file.failed
        mov r8, rax
        xor edi, edi
        mov rsi, r12
        mov edx, {_PROT_READ}
        mov r10d, {_PRIVATE_POPULATED}
        xor r9d, r9d
        mov eax, {MMAP}
        syscall
        mov rdx, rax
        mov rdi, r8
        mov eax, {CLOSE}
        syscall
        mov rax, rdx
        cmp rax, {SYSCALL_FAILED}
        jae @map_file.failed
        ret
    map_file.failed:
        xor eax, eax
        ret

    .routine unmap_file
        test rdi, rdi
        je @unmap_file.done
        mov rsi, r12
        mov eax, {MUNMAP}
        syscall
    unmap_file.done:
        ret
    """


_STRINGS = f"""
    .routine is_path                    ; ZF if the string at rdi, which it keeps, has a slash
        mov rax, rdi
    is_path.letter:
        cmp byte ptr [rax], {_SLASH}
        je @is_path.done
        inc rax
        cmp byte ptr [rax - 1], 0
        jne @is_path.letter
        test rax, rax
    is_path.done:
        ret

    .routine append                     ; the string at rsi to rdi, which it leaves at the new end
        movzx eax, byte ptr [rsi]
        mov byte ptr [rdi], al
        test eax, eax
        je @append.done
        inc rsi
        inc rdi
        jmp @append
    append.done:
        ret

    .routine length                     ; of the string at rdi
        mov rax, -1
    length.letter:
        inc rax
        cmp byte ptr [rdi + rax], 0
        jne @length.letter
        ret
"""
