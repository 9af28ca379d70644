"""Stand-ins for free, realloc and operator delete that zero the block first.

A block is measured by `malloc_usable_size`, and only if that comes from the file that frees the block. Under an
allocator that lacks it, blocks are freed as they are, and the library says so once as it loads.
"""

from collections.abc import Collection

from zeroize_patches.x86_64.system import WRITE, saving

from . import zeroing

FREES = ("free",)
SIZED_FREES = ("free_sized", "free_aligned_sized")
REALLOCS = ("realloc", "reallocarray")
_ALIGNED = "St11align_val_t"
_SIZED_DELETES = tuple(f"_Zd{kind}Pvm{aligned}" for kind in "la" for aligned in ("", _ALIGNED))
_BASE_DELETES = tuple(f"_Zd{kind}Pv{aligned}" for kind in "la" for aligned in ("", _ALIGNED))
_DELETES = (*_BASE_DELETES, *(f"{name}RKSt9nothrow_t" for name in _BASE_DELETES))
DEALLOCATORS = (*FREES, *SIZED_FREES, *REALLOCS, *_DELETES, *_SIZED_DELETES)
# Exported by the library that wipes the whole process's heap.
PROCESS_WIDE = "zeroize_rewrite_wipes_heap"
# Where this is defined, so is the C++ library's own operator delete, which calls free.
_IN_CXX_LIBRARY = "_ZSt15get_new_handlerv"
_MALLOC, _NEW = 1, 2  # bits of `measurable`
ALL_MEASURABLE = _MALLOC | _NEW
# Up to this size a copy costs little, so a block gets just what is asked for.
SMALL_BLOCK = 4096
# A larger one with more room to spare than this ends in a note of how much is in use: that size, then
# ~(size ^ address). Without it, each step of growth would look like shrinking, and would wipe all the room again.
SMALL_SPARE, NOTE_BYTES = 256, 16
_WARNING = b"zeroize-rewrite: this allocator's blocks cannot be measured, so they are freed without being wiped\n"


def label(name: str) -> str:
    return f"stand_in_{name}"


def protected_label(name: str) -> str:
    """The routine of the protected heap that does this function's work."""
    labels = {"realloc": "reallocate", "reallocarray": "resize_array", "malloc_usable_size": "measure"}
    return f"{labels.get(name, 'free')}_protected"


def _start_of(name: str, has_protected_heap: bool) -> str:
    test = "stays_protected" if name in REALLOCS else "is_protected"
    return f".routine {label(name)}\n" + (f"call @{test}\njb @{protected_label(name)}" if has_protected_heap else "")


def imports(used: Collection[str]) -> list[str]:
    names = {*used, "free", "malloc", "malloc_usable_size", "dladdr", PROCESS_WIDE}
    if set(used) & set(_DELETES):
        names |= {*_BASE_DELETES, _IN_CXX_LIBRARY}
    if set(used) & set(REALLOCS):
        names.add("__errno_location")
    return sorted(names)


def routines(used: Collection[str], has_protected_heap: bool = False) -> str:
    """For a hardened library, which runs `start_heap` as it loads."""
    deletes = [name for name in imports(used) if name in _DELETES]
    return _start(deletes, has_protected_heap) + deallocators(used, has_protected_heap)


def deallocators(used: Collection[str], has_protected_heap: bool = False) -> str:
    """Each reaches the real function through `slot.NAME`."""
    parts = [zeroing.zero_block()]
    if set(used) & set(REALLOCS):
        parts += [zeroing.copy_block(), _RESIZE_IN_PLACE, _MOVE]
    for name in sorted(used):
        parts += [_start_of(name, has_protected_heap), _reallocate(name) if name in REALLOCS else _free(name)]
    return "".join(parts)


def _free(name: str) -> str:
    here = label(name)
    push, pop = saving("rdi", "rsi", "rdx")
    measure = f"""
        test byte ptr [rip + @measurable], {_NEW if name in _DELETES else _MALLOC}
        je @{here}.stock
        {push}
        call qword ptr [rip + @slot.malloc_usable_size]
        {pop}
        mov rcx, rax
    """
    return f"""
        test rdi, rdi
        je @{here}.stock
        {"mov rcx, rsi" if name in _SIZED_DELETES else measure}
        call @zero_block
        ; After our realloc, the size that the caller knows is not the one that the allocator does.
        {"jmp qword ptr [rip + @slot.free]" if name in SIZED_FREES else ""}
    {here}.stock:
        jmp qword ptr [rip + @slot.{name}]
    """


def _reallocate(name: str) -> str:
    """The allocator would move a block without wiping it, so the move is made here."""
    here = label(name)
    push, pop = saving("rdi", "rsi", "rdx", "rax", "rax")
    product = f"mov rax, rsi\nmov rcx, rdx\nmul rcx\nmov rdx, rcx\njo @{here}.stock"
    arguments = "mov rdi, qword ptr [rsp + 32]\nmov rsi, qword ptr [rsp + 8]\nmov rdx, qword ptr [rsp]"
    return f"""
        test rdi, rdi
        je @{here}.stock
        test byte ptr [rip + @measurable], {_MALLOC}
        je @{here}.stock
        {product if name == "reallocarray" else "mov rax, rsi"}
        {push}
        call qword ptr [rip + @slot.malloc_usable_size]
        mov qword ptr [rsp], rax
        {arguments}                     ; the block, the size wanted, the size that it has
        test rsi, rsi
        je @{here}.nothing
        cmp rsi, rdx
        ja @{here}.move
        shr rax, 1
        cmp rsi, rax
        jae @{here}.in_place
    {here}.move:
        call @move_block
        test rax, rax
        jne @{here}.return
        {arguments}
        cmp rsi, rdx
        ja @{here}.hand_over            ; with no room for a second block, the allocator can only extend this one
    {here}.in_place:
        call @resize_in_place
    {here}.return:
        add rsp, 40
        .cfa rsp, 8
        ret
        .cfa rsp, 48
    {here}.nothing:                     ; what a size of zero gives is the allocator's to say
        mov rcx, rdx
        call @zero_block
    {here}.hand_over:
        {pop}
    {here}.stock:
        jmp qword ptr [rip + @slot.{name}]
    """


_RESIZE_IN_PLACE = f"""
    .routine resize_in_place            ; the block at rdi, of rdx bytes, to rsi. It wipes what is given up.
        .clobbers rax, rcx, rdi, r8, r9, r10, r11
        mov rcx, rdx
        sub rcx, rsi
        cmp rdx, {SMALL_BLOCK}
        jbe @resize_in_place.wipe
        cmp rcx, {SMALL_SPARE}
        jbe @resize_in_place.wipe
        mov r8, qword ptr [rdi + rdx - {NOTE_BYTES}]
        mov rax, qword ptr [rdi + rdx - 8]
        xor rax, r8
        not rax
        cmp rax, rdi
        cmovne r8, rdx                  ; no note: all of it may have been used
        lea rcx, [rdx - {NOTE_BYTES}]
        cmp r8, rcx
        cmovb rcx, r8
        mov rax, rsi
        xor rax, rdi
        not rax
        mov qword ptr [rdi + rdx - {NOTE_BYTES}], rsi
        mov qword ptr [rdi + rdx - 8], rax
        sub rcx, rsi
        jbe @resize_in_place.done
    resize_in_place.wipe:
        add rdi, rsi
        call @zero_block
        sub rdi, rsi
    resize_in_place.done:
        mov rax, rdi
        ret
"""

_MOVE = f"""
    .routine move_block                 ; the block at rdi, of rdx bytes, to a new one of rsi or more; or 0
        .clobbers caller_saved
        {saving("rdi", "rsi", "rdx", "rax", "rax")[0]}
        call qword ptr [rip + @slot.__errno_location]
        mov qword ptr [rsp + 8], rax
        mov eax, dword ptr [rax]
        mov dword ptr [rsp], eax
        mov rax, qword ptr [rsp + 16]
        cmp rax, qword ptr [rsp + 24]
        jae @move_block.exact
        cmp rax, {SMALL_BLOCK}
        jbe @move_block.exact
        mov rdi, rax                    ; half as much again, so that growth in small steps is linear
        shr rdi, 1
        add rdi, rax
        cmp rdi, qword ptr [rsp + 24]
        jbe @move_block.exact
        call qword ptr [rip + @slot.malloc]
        test rax, rax
        jne @move_block.allocated
    move_block.exact:
        mov rdi, qword ptr [rsp + 24]
        call qword ptr [rip + @slot.malloc]
    move_block.allocated:
        mov rcx, qword ptr [rsp + 8]    ; an attempt that failed is not the caller's error
        mov edx, dword ptr [rsp]
        mov dword ptr [rcx], edx
        test rax, rax
        je @move_block.done
        mov qword ptr [rsp], rax
        mov rdi, rax
        mov rsi, qword ptr [rsp + 32]
        mov rcx, qword ptr [rsp + 24]
        cmp rcx, qword ptr [rsp + 16]
        cmova rcx, qword ptr [rsp + 16]
        call @copy_block
        mov rdi, qword ptr [rsp + 32]
        mov rcx, qword ptr [rsp + 16]
        call @zero_block
        call qword ptr [rip + @slot.free]
        mov rax, qword ptr [rsp]
    move_block.done:
        add rsp, 40
        .cfa rsp, 8
        ret
"""


def _start(deletes: list[str], may_be_hooked: bool) -> str:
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
        .clobbers caller_saved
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
        mov byte ptr [rip + @measurable], {ALL_MEASURABLE}
    start_heap.done:
        add rsp, 16
        .cfa rsp, 16
        pop rbx
        .cfa rsp, 8
        ret
        .cfa rsp, 32
    start_heap.warn:
        cmp qword ptr [rip + @slot.{PROCESS_WIDE}], 0
        jne @start_heap.done            ; then `free` is that library's, which does the wiping
        mov edi, 2
        lea rsi, [rip + @start_heap.warning]
        mov edx, {len(_WARNING)}
        mov eax, {WRITE}
        syscall
        jmp @start_heap.done
    start_heap.warning:
        .constant {_WARNING.hex()}

    .routine file_of                    ; the load address of the file that holds rdi, or 0
        .clobbers caller_saved
        {"call @unhook" if may_be_hooked else ""}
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
