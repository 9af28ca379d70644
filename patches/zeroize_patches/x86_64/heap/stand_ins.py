"""Stand-ins for free, realloc and operator delete that zero the block first.

A block is measured by `malloc_usable_size`, and only if that comes from the file that frees the block. Under an
allocator that lacks it, blocks are freed as they are, and the library says so once as it loads.
"""

from collections.abc import Collection

from zeroize_patches.x86_64.system import WRITE, saving

FREES = ("free",)
REALLOCS = ("realloc", "reallocarray")
_ALIGNED = "St11align_val_t"
_SIZED_DELETES = tuple(f"_Zd{kind}Pvm{aligned}" for kind in "la" for aligned in ("", _ALIGNED))
_BASE_DELETES = tuple(f"_Zd{kind}Pv{aligned}" for kind in "la" for aligned in ("", _ALIGNED))
_DELETES = (*_BASE_DELETES, *(f"{name}RKSt9nothrow_t" for name in _BASE_DELETES))
RELEASES = (*FREES, *REALLOCS, *_DELETES, *_SIZED_DELETES)
# Where this is defined, so is the C++ library's own operator delete, which calls free.
_IN_CXX_LIBRARY = "_ZSt15get_new_handlerv"
_MALLOC, _NEW = 1, 2  # bits of `measurable`
_WARNING = b"zeroize-rewrite: this allocator's blocks cannot be measured, so they are freed without being wiped\n"


def label(name: str) -> str:
    return f"wiping_{name}"


def imports(used: Collection[str]) -> list[str]:
    deletes = [*_BASE_DELETES, _IN_CXX_LIBRARY] if set(used) & set(_DELETES) else []
    return sorted({*used, *deletes, "free", "malloc", "malloc_usable_size", "dladdr"})


def routines(used: Collection[str]) -> str:
    parts = [_start([name for name in imports(used) if name in _DELETES]), _ZERO_BLOCK]
    for name in sorted(used):
        parts.append(_reallocate(name) if name in REALLOCS else _release(name))
    return "".join(parts)


_ZERO_BLOCK = """
    .routine zero_block                 ; rcx bytes at rdi, which it keeps
        mov r11, rdi
        xor eax, eax
        rep stosb byte ptr [rdi], al
        mov rdi, r11
        ret
"""


def _release(name: str) -> str:
    push, pop = saving("rdi", "rsi", "rdx")
    measure = f"""
        test byte ptr [rip + @measurable], {_MALLOC if name in FREES else _NEW}
        je @{label(name)}.release
        {push}
        call qword ptr [rip + @slot.malloc_usable_size]
        {pop}
        mov rcx, rax
    """
    return f"""
    .routine {label(name)}
        test rdi, rdi
        je @{label(name)}.release
        {"mov rcx, rsi" if name in _SIZED_DELETES else measure}
        call @zero_block
    {label(name)}.release:
        jmp qword ptr [rip + @slot.{name}]
    """


def _reallocate(name: str) -> str:
    """The allocator would move a block without wiping it, so the move is made here."""
    here = label(name)
    push, pop = saving("rdi", "rsi", "rdx", "rax", "rax")
    product = f"mov rax, rsi\nmov rcx, rdx\nmul rcx\nmov rdx, rcx\njo @{here}.stock"
    return f"""
    .routine {here}
        test rdi, rdi
        je @{here}.stock
        test byte ptr [rip + @measurable], {_MALLOC}
        je @{here}.stock
        {product if name == "reallocarray" else "mov rax, rsi"}
        {push}
        call qword ptr [rip + @slot.malloc_usable_size]
        mov qword ptr [rsp], rax        ; the old size; the new one is above it
        mov rdi, qword ptr [rsp + 8]
        test rdi, rdi
        je @{here}.nothing
        cmp rdi, rax
        ja @{here}.move
        shr rax, 1
        cmp rdi, rax
        jae @{here}.in_place
    {here}.move:
        call qword ptr [rip + @slot.malloc]
        mov rcx, qword ptr [rsp + 8]
        test rax, rax
        jne @{here}.copy
        cmp rcx, qword ptr [rsp]
        ja @{here}.return
    {here}.in_place:
        mov rdi, qword ptr [rsp + 32]
        add rdi, qword ptr [rsp + 8]
        mov rcx, qword ptr [rsp]
        sub rcx, qword ptr [rsp + 8]
        call @zero_block
        mov rax, qword ptr [rsp + 32]
        jmp @{here}.return
    {here}.copy:
        cmp rcx, qword ptr [rsp]
        cmova rcx, qword ptr [rsp]
        mov qword ptr [rsp + 8], rax
        mov rdi, rax
        mov rsi, qword ptr [rsp + 32]
        rep movsb byte ptr [rdi], byte ptr [rsi]
        mov rdi, qword ptr [rsp + 32]
        mov rcx, qword ptr [rsp]
        call @zero_block
        call qword ptr [rip + @slot.free]
        mov rax, qword ptr [rsp + 8]
    {here}.return:
        add rsp, 40
        .cfa rsp, 8
        ret
        .cfa rsp, 48
    {here}.nothing:                     ; what a size of zero gives is the allocator's to say
        mov rdi, qword ptr [rsp + 32]
        mov rcx, rax
        call @zero_block
        {pop}
    {here}.stock:
        jmp qword ptr [rip + @slot.{name}]
    """


def _start(deletes: list[str]) -> str:
    def file_of(name: str) -> str:
        return f"mov rdi, qword ptr [rip + @slot.{name}]\ncall @file_of"

    def check(name: str) -> str:
        return f"""
        {file_of(name)}
        cmp rax, rbx
        je @start_heap.{name}
        cmp rax, qword ptr [rsp]
        jne @start_heap.warn
    start_heap.{name}:
        """

    cxx_library = f"{file_of(_IN_CXX_LIBRARY)}\nmov qword ptr [rsp], rax" if deletes else ""
    return f"""
    .routine start_heap
        push rbx
        .cfa rsp, 16
        .saved rbx, -16
        sub rsp, 16
        .cfa rsp, 32
        {file_of("free")}
        mov rbx, rax
        test rax, rax
        je @start_heap.warn
        {file_of("malloc_usable_size")}
        cmp rax, rbx
        jne @start_heap.warn
        mov byte ptr [rip + @measurable], {_MALLOC}
        {cxx_library}
        {"".join(map(check, deletes))}
        mov byte ptr [rip + @measurable], {_MALLOC | _NEW}
    start_heap.done:
        add rsp, 16
        .cfa rsp, 16
        pop rbx
        .cfa rsp, 8
        ret
        .cfa rsp, 32
    start_heap.warn:
        mov edi, 2
        lea rsi, [rip + @start_heap.warning]
        mov edx, {len(_WARNING)}
        mov eax, {WRITE}
        syscall
        jmp @start_heap.done
    start_heap.warning:
        .bytes {_WARNING.hex()}

    .routine file_of                    ; the load address of the file that holds rdi, or 0
        push 0
        push 0
        push 0
        push 0
        push 0
        .cfa rsp, 48
        mov rax, qword ptr [rip + @slot.dladdr]
        test rax, rax
        je @file_of.done
        mov rsi, rsp
        call rax
        mov rax, qword ptr [rsp + 8]
    file_of.done:
        add rsp, 40
        .cfa rsp, 8
        ret
    """
