"""A library to preload, which wipes every freed block, ended thread's stack and used signal stack of a process.

Each export jumps through `route.NAME`, which leads to a stand-in where that is safe, and otherwise straight to the
definition that the export hides, in `slot.NAME`. Routes are chosen at the first call, which can come before our
constructor. `first.NAME` is the definition that the program itself uses.
"""

from collections.abc import Mapping

from zeroize_patches.x86_64.assembler import Assembly
from zeroize_patches.x86_64.domains import WATCH
from zeroize_patches.x86_64.linkage import Module, gnu_hash, text
from zeroize_patches.x86_64.system import MPROTECT, keeping, saving

from . import ended_threads, interrupted_calls, next_symbol, signal_stacks, stand_ins, zeroing

# All four must come from one file, the allocator, or its blocks cannot be measured and moved.
ALLOCATOR = ("free", "malloc", "realloc", "malloc_usable_size")
# jemalloc and tcmalloc trust the size that these are told, and our realloc can change a block's.
_OWN_SIZED_FREES = ("sdallocx", "tc_free_sized")
_ONLY_IN_GLIBC = "gnu_get_libc_version"
_READ_ONLY = 1
_CACHE_KEY, _SMALLEST_BLOCK = 8, 24  # where glibc marks a block that is in a thread's cache
_SMALLEST_CHUNK, _SMALL_CHUNK = 32, 512  # a block with its header; one that has a mapping to itself is larger

_DEALLOCATORS = {name: stand_ins.label(name) for name in stand_ins.DEALLOCATORS}
_DEALLOCATORS |= dict.fromkeys(_OWN_SIZED_FREES, stand_ins.label("free"))
_WATCHED = {name: ended_threads.label(name) for name in ended_threads.CREATORS}
_WATCHED |= {name: signal_stacks.label(name) for name in (*signal_stacks.WRAPPED, *interrupted_calls.WRAPPED)}
_WATCHED["__sigaction"] = signal_stacks.label("sigaction")


def assemble(addition: Module | None = None, wrappers: Mapping[str, str] | None = None) -> Module:
    """`addition` brings code of its own, and `wrappers` name those of its routines that stand in for a function."""
    addition = addition or Module(Assembly(), ())
    watched = {**_WATCHED, **(wrappers or {})}
    exports = [*_DEALLOCATORS, *watched]
    hidden = list(dict.fromkeys([*ALLOCATOR, _ONLY_IN_GLIBC, *exports]))
    for source in (
        stand_ins.deallocators(stand_ins.DEALLOCATORS),
        _FREE_ONCE,
        "".join(map(_export, exports)),
        _choose_routes(hidden, watched),
        _constructor(addition.constructor),
        next_symbol.find_next(),
        zeroing.zero_stack(),
        ended_threads.routines(),
        signal_stacks.routines(),
        interrupted_calls.routines(_ONLY_IN_GLIBC),
    ):
        addition.assembly.add(source)
    called = ("__errno_location", *next_symbol.IMPORTS, *ended_threads.IMPORTS, *interrupted_calls.IMPORTS)
    tables = ["measurable", "cache_key", *(f"route.{name}" for name in exports)]
    tables += [f"{kind}.{name}" for name in hidden for kind in ("slot", "file")]
    return Module(
        addition.assembly,
        [*exports, stand_ins.PROCESS_WIDE, WATCH],
        {f"slot.{name}": name for name in called}
        | {"first.malloc": "malloc", "first.free": "free", "first.sigaction": "sigaction", **addition.imports},
        # Before glibc 2.34 a program may lack this library, and would take our pthread_create for a sign of it.
        needed=["libpthread.so.0"],
        constructor="on_load",
        tables=dict.fromkeys(tables, 8),
        variables={
            **ended_threads.VARIABLES,
            **signal_stacks.VARIABLES,
            **interrupted_calls.VARIABLES,
            **addition.variables,
        },
    )


def _export(name: str) -> str:
    push, pop = saving("rdi", "rsi", "rdx", "rcx", "rax")
    return f"""
    .align 16
    .routine {name}
        endbr64
        mov rax, qword ptr [rip + @route.{name}]
        test rax, rax
        je @first_call.{name}
        jmp rax
    first_call.{name}:
        {push}
        call @choose_routes
        {pop}
        jmp qword ptr [rip + @route.{name}]
    """


def _choose_routes(hidden: list[str], watched: Mapping[str, str]) -> str:
    def find(name: str) -> str:
        return f"""
        lea rdi, [rip + @name.{name}]
        mov esi, {gnu_hash(name)}
        call @find_next
        mov qword ptr [rip + @slot.{name}], rax
        mov qword ptr [rip + @file.{name}], rdx
        """

    def route(name: str, stand_in: str) -> str:
        if name in watched:
            choice = "mov rax, rcx"
        else:
            choice = f"cmp {'rbx' if name in ALLOCATOR else 'rbp'}, qword ptr [rip + @file.{name}]\ncmove rax, rcx"
        return f"""
        mov rax, qword ptr [rip + @slot.{name}]
        lea rcx, [rip + @{stand_in}]
        test rax, rax
        jne @choose_routes.{name}
        mov qword ptr [rip + @symbol.{name}], rax
        mov rcx, qword ptr [rip + @first.free]
        mov rax, rcx
    choose_routes.{name}:
        {choice}
        mov qword ptr [rip + @route.{name}], rax
        """

    enter, leave = keeping("rbx", "rbp")
    same_file = "\n".join(f"cmp rbx, qword ptr [rip + @file.{name}]\ncmovne rbx, rbp" for name in ALLOCATOR[1:])
    return f"""
    .routine choose_routes
        {enter}
        {"".join(map(find, hidden))}
        mov qword ptr [rip + @measurable], {stand_ins.ALL_MEASURABLE}
        mov rbp, -1                     ; no file
        mov rbx, qword ptr [rip + @file.free]
        {same_file}                     ; rbx is the allocator
        mov rax, qword ptr [rip + @first.malloc]
        cmp rax, qword ptr [rip + @slot.malloc]
        cmove rbp, rbx                  ; and so is rbp, unless the program has a malloc of its own
        ; A deallocator from any other file, such as the C++ library's delete, is left to call `free`.
        ; An export that hides nothing is withdrawn, or it would hide a plugin's own delete. A weak reference to a
        ; sized free can have found it already, and gets `free`.
        {"".join(route(name, stand_in) for name, stand_in in {**_DEALLOCATORS, **watched}.items())}
        {leave}
        ret
        {"".join(text(f"name.{name}", name.encode()) for name in hidden)}
    """


def _constructor(also: str | None) -> str:
    enter, leave = keeping("rbx")
    return f"""
    .routine {stand_ins.PROCESS_WIDE}
        endbr64
        ret

    .routine on_load
        endbr64
        {enter}
        mov qword ptr [rip + @main_stack], rsp
        cmp qword ptr [rip + @route.free], 0
        jne @on_load.chosen
        call @choose_routes
    on_load.chosen:
        mov rax, qword ptr [rip + @file.{_ONLY_IN_GLIBC}]
        cmp rax, qword ptr [rip + @file.free]
        jne @on_load.seal
        lea rax, [rip + @{stand_ins.label("free")}]
        cmp rax, qword ptr [rip + @route.free]
        jne @on_load.seal
        mov rax, qword ptr [rip + @first.malloc]
        cmp rax, qword ptr [rip + @slot.malloc]
        jne @on_load.seal
        mov edi, {_SMALLEST_BLOCK}
        call rax
        mov rbx, rax
        test rax, rax
        je @on_load.seal
        mov qword ptr [rbx + {_CACHE_KEY}], 0
        mov rdi, rbx
        call qword ptr [rip + @slot.free]
        mov rax, qword ptr [rbx + {_CACHE_KEY}]
        test rax, rax
        je @on_load.seal
        mov qword ptr [rip + @cache_key], rax
        lea rax, [rip + @free_once]
        mov qword ptr [rip + @route.free], rax
    on_load.seal:                       ; a writable pointer that `free` jumps through is a gift to an exploit
        lea rdi, [rip + @base]
        lea rsi, [rip + @code]
        sub rsi, rdi
        mov edx, {_READ_ONLY}
        mov eax, {MPROTECT}
        syscall
        {f"call @{also}" if also else ""}
        {leave}
        ret
    """


_STORE_AND_STEP = """
        movups xmmword ptr [rdi + rcx], xmm0
        sub ecx, 16
        cmovl ecx, eax
"""
# glibc catches a second free of a small block by the mark that the first one left, so the wipe must spare that mark.
_FREE_ONCE = f"""
    .routine free_once
        test rdi, rdi
        je @free_once.nothing
        mov rcx, qword ptr [rdi - 8]    ; most blocks are small, and their header gives the size without a call
        and rcx, -16
        sub rcx, {_SMALLEST_CHUNK}
        cmp rcx, {_SMALL_CHUNK - _SMALLEST_CHUNK}
        ja @free_once.measure
        mov rsi, qword ptr [rip + @cache_key]
        cmp rsi, qword ptr [rdi + {_CACHE_KEY}]
        je @free_once.measure
        add ecx, {_SMALLEST_BLOCK - 16}
        xor eax, eax
        pxor xmm0, xmm0
    free_once.small:                    ; from the end. A spare store at the start costs less than a branch.
        {_STORE_AND_STEP * 4}
        jge @free_once.small
        movups xmmword ptr [rdi], xmm0
        jmp qword ptr [rip + @slot.free]
    free_once.measure:
        push rdi
        .cfa rsp, 16
        call qword ptr [rip + @slot.malloc_usable_size]
        mov rdi, qword ptr [rsp]
        mov rcx, rax
        mov rsi, qword ptr [rip + @cache_key]
        cmp rsi, qword ptr [rdi + {_CACHE_KEY}]
        sete dl
        call @zero_block
        pop rdi
        .cfa rsp, 8
        test dl, dl
        je @free_once.free
        mov qword ptr [rdi + {_CACHE_KEY}], rsi
    free_once.free:
        jmp qword ptr [rip + @slot.free]
    free_once.nothing:
        ret
"""
