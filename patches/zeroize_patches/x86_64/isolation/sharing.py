"""The files of a process that have a protected heap share one domain, which the first of them to load founds.

Its blocks and hooks must outlast `dlclose`, so each of these files stays loaded.
"""

from zeroize_patches.specs import Isolation
from zeroize_patches.x86_64.domains import BADGE_BYTES
from zeroize_patches.x86_64.system import keeping

IMPORTS = ("dl_iterate_phdr", "dlopen", "__register_atfork", "pthread_atfork")
_BASE, _NAME, _HEADERS, _HEADER_COUNT = 0, 8, 16, 24  # struct dl_phdr_info
_HEADER_BYTES, _FLAGS, _VADDR, _MEMSZ, _PT_LOAD = 56, 4, 16, 40, 1
_ADDED_SEGMENTS = 0x564  # their flags in turn: code, data, constants
_FOUND, _OWN_NAME = 0, 8
_KEEP_LOADED = 0x1 | 0x4 | 0x1000  # RTLD_LAZY, RTLD_NOLOAD and RTLD_NODELETE
# It changes with the layout of a domain. Files that do without keys have one of their own.
_MAGIC, _KEYLESS_MAGIC = 0x7A72_6401, 0x7A72_6B01


def routines(isolation: Isolation) -> str:
    magic = _KEYLESS_MAGIC if isolation.keys == "off" else _MAGIC
    enter, leave = keeping(room=16)
    start, end = keeping("rbx", "r15")
    return f"""
    .routine watch_forks                ; a child holds the keys even if it never makes a call
        .clobbers caller_saved
        mov rax, qword ptr [rip + @slot.__register_atfork]
        test rax, rax
        cmove rax, qword ptr [rip + @slot.pthread_atfork]
        xor edi, edi
        xor esi, esi
        lea rdx, [rip + @in_child]
        xor ecx, ecx
        jmp rax

    .routine in_child
        endbr64
        {start}
        lea r15, [rip + @domain]
        call @lock_again
        {end}
        ret

    .routine join_domain                ; gives the domain to use in r15, and clears ZF if the loader lists this file
        .clobbers caller_saved, r15
        {enter}
        lea rax, [rip + @domain]
        mov qword ptr [rsp + {_FOUND}], rax
        mov qword ptr [rsp + {_OWN_NAME}], 0
        lea rdi, [rip + @look_for_domain]
        mov rsi, rsp
        call qword ptr [rip + @slot.dl_iterate_phdr]
        mov r15, qword ptr [rsp + {_FOUND}]
        lea rax, [rip + @domain]
        neg rax
        add rax, r15
        mov qword ptr [rip + @domain_offset], rax
        lea rax, [rip + @badge]
        mov qword ptr [rax + 8], r15
        xor rax, {magic}
        mov qword ptr [rip + @badge], rax
        mov rdi, qword ptr [rsp + {_OWN_NAME}]
        test rdi, rdi
        je @join_domain.done
        cmp byte ptr [rdi], 0           ; the program itself
        je @join_domain.done
        mov rax, qword ptr [rip + @slot.dlopen]
        test rax, rax                   ; without it there is no dlclose either
        je @join_domain.done
        mov esi, {_KEEP_LOADED}
        call rax
    join_domain.done:
        mov rax, qword ptr [rsp + {_OWN_NAME}]
        {leave}
        test rax, rax
        ret

    .routine look_for_domain            ; called by dl_iterate_phdr
        endbr64
        mov rsi, qword ptr [rdi + {_HEADERS}]
        movzx ecx, word ptr [rdi + {_HEADER_COUNT}]
        xor r8d, r8d                    ; the flags of the segments so far
        xor r9d, r9d                    ; where a badge would be in the last
        sub rsi, {_HEADER_BYTES}
    look_for_domain.header:
        add rsi, {_HEADER_BYTES}
        sub ecx, 1
        jb @look_for_domain.done
        cmp dword ptr [rsi], {_PT_LOAD}
        jne @look_for_domain.header
        mov r10, r9
        mov r9, qword ptr [rdi + {_BASE}]
        add r9, qword ptr [rsi + {_VADDR}]
        add r9, qword ptr [rsi + {_MEMSZ}]
        sub r9, {BADGE_BYTES}
        shl r8d, 4
        or r8d, dword ptr [rsi + {_FLAGS}]
        and r8d, 0xfff
        cmp r8d, {_ADDED_SEGMENTS}
        jne @look_for_domain.header
        lea rax, [rip + @badge]
        cmp rax, r10
        je @look_for_domain.own
        mov rax, r10
        xor rax, {magic}
        cmp rax, qword ptr [r10]
        jne @look_for_domain.header
        mov rax, qword ptr [r10 + 8]
        mov qword ptr [rdx + {_FOUND}], rax
        jmp @look_for_domain.header
    look_for_domain.own:
        mov rax, qword ptr [rdi + {_NAME}]
        mov qword ptr [rdx + {_OWN_NAME}], rax
    look_for_domain.done:
        xor eax, eax
        ret
    """
