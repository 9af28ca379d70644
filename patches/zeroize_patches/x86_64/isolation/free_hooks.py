"""Lets any code in the process free a protected block.

The C++ library frees a string that the file's inlined code allocated, and a caller frees a handle that it never looked
into. So every loaded file's slots for `free` and its kin are led to hooks, which pass any other block straight on.
The hooks are those of the file that founded the domain.
"""

import errno

from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.domains import HOOKS, ORIGINALS, REDIRECT, domain
from zeroize_patches.x86_64.heap import stand_ins
from zeroize_patches.x86_64.linkage import text
from zeroize_patches.x86_64.system import FUTEX, MPROTECT, READ_WRITE, keeping, system_call

HOOKED = (*stand_ins.DEALLOCATORS, "malloc_usable_size")
_HOOK_BYTES = 64
_BASE, _HEADERS, _HEADER_COUNT = 0, 16, 24  # struct dl_phdr_info
_HEADER_BYTES, _VADDR, _PT_DYNAMIC = 56, 16, 2
# The tags that are read, each kept at its number times 8 on the stack.
_PLTRELSZ, _STRTAB, _SYMTAB, _RELA, _RELASZ, _TEXTREL, _JMPREL, _TAGS = 2, 5, 6, 7, 8, 22, 23, 24
_RELA_BYTES, _DIRECT, _GLOB_DAT, _JUMP_SLOT = 24, 1, 6, 7
_READ_ONLY = 1
# FUTEX_WAKE_OP, which here wakes nobody and ORs zero into a word.
_WAKE_OP, _OR_ZERO = 133, 2 << 28


def routines() -> str:
    return _hooks() + _start() + _redirect_file() + _redirect_table() + _write_slot()


def _hooks() -> str:
    each = (
        f"""
        endbr64
        call @is_protected
        jb @{stand_ins.protected_label(name)}
        lea rax, [rip + @domain]
        jmp qword ptr [rax + {ORIGINALS + 8 * index}]
        .align {_HOOK_BYTES}
        """
        for index, name in enumerate(HOOKED)
    )
    return f"""
    .align {_HOOK_BYTES}
    .routine hooks
        {"".join(each)}

    .routine unhook                     ; the function in rdi: what it stands for
        .clobbers rax, rcx, rdi
        {domain("rcx")}
        mov rax, rdi
        sub rax, qword ptr [rcx + {HOOKS}]
        cmp rax, {_HOOK_BYTES * len(HOOKED)}
        jae @unhook.done
        shr eax, {_HOOK_BYTES.bit_length() - 1}
        mov rdi, qword ptr [rcx + rax*8 + {ORIGINALS}]
    unhook.done:
        ret
    """


def _start() -> str:
    originals = (
        f"mov rax, qword ptr [rip + @slot.{name}]\nmov qword ptr [r15 + {ORIGINALS + 8 * index}], rax\n"
        for index, name in enumerate(HOOKED)
    )
    return f"""
    .routine offer_hooks                ; to the domain in r15, which this file founds
        .clobbers rax
        {"".join(originals)}
        lea rax, [rip + @hooks]
        mov qword ptr [r15 + {HOOKS}], rax
        lea rax, [rip + @redirect_file]
        mov qword ptr [r15 + {REDIRECT}], rax
        ret

    .routine redirect_files             ; all that are loaded by now
        .clobbers caller_saved
        mov rdi, qword ptr [r15 + {REDIRECT}]
        jmp qword ptr [rip + @slot.dl_iterate_phdr]
    hooked_names:
        {"".join(text(f"hooked.{name}", name.encode()) for name in HOOKED)}
    """


def _redirect_file() -> str:
    enter, leave = keeping("rbx", "rbp", "r12", "r13", "r14", "r15", room=8 * _TAGS)

    def address(register: str, tag: int) -> str:
        """glibc has added the base to most tables' addresses, and musl to none."""
        place = f"qword ptr [rsp + {8 * tag}]"
        return f"mov {register}, {place}\nlea rax, [{register} + rbp]\ncmp {register}, rbp\ncmovb {register}, rax"

    def table(start: int, size: int) -> str:
        return f"{address('rbx', start)}\nmov r14, qword ptr [rsp + {8 * size}]\nadd r14, rbx\ncall @redirect_table"

    return f"""
    .routine redirect_file              ; called by dl_iterate_phdr
        endbr64
        {enter}
        mov rbp, qword ptr [rdi + {_BASE}]
        mov rsi, qword ptr [rdi + {_HEADERS}]
        movzx r8d, word ptr [rdi + {_HEADER_COUNT}]
        mov rdi, rsp
        mov ecx, {8 * _TAGS}
        xor eax, eax
        rep stosb byte ptr [rdi], al
    redirect_file.header:
        sub r8d, 1
        jb @redirect_file.done
        mov eax, dword ptr [rsi]
        mov rdx, qword ptr [rsi + {_VADDR}]
        add rsi, {_HEADER_BYTES}
        cmp eax, {_PT_DYNAMIC}
        jne @redirect_file.header
        add rdx, rbp
    redirect_file.tag:
        mov rax, qword ptr [rdx]
        mov rcx, qword ptr [rdx + 8]
        add rdx, 16
        cmp rax, {_TEXTREL}
        je @redirect_file.done          ; its slots may lie in code
        cmp rax, {_TAGS}
        jae @redirect_file.tag
        mov qword ptr [rsp + rax*8], rcx
        test rax, rax
        jne @redirect_file.tag
        {address("r12", _SYMTAB)}
        {address("r13", _STRTAB)}
        {table(_RELA, _RELASZ)}
        {table(_JMPREL, _PLTRELSZ)}
    redirect_file.done:
        xor eax, eax
        {leave}
        ret
    """


def _redirect_table() -> str:
    return f"""
    .routine redirect_table             ; from rbx to r14, in the file at rbp, with the symbols in r12 and names in r13
        .clobbers caller_saved, rbx, r15
        sub rbx, {_RELA_BYTES}
    redirect_table.next:
        add rbx, {_RELA_BYTES}
        cmp rbx, r14
        jae @redirect_table.done
        mov eax, dword ptr [rbx + 8]
        cmp eax, {_JUMP_SLOT}
        je @redirect_table.named
        cmp eax, {_GLOB_DAT}
        je @redirect_table.named
        cmp eax, {_DIRECT}
        jne @redirect_table.next
    redirect_table.named:
        mov eax, dword ptr [rbx + 12]
        lea rax, [rax + rax*2]
        lea r8, [r12 + rax*8]
        lea rdi, [rip + @hooked_names]
        xor r15d, r15d
    redirect_table.name:
        mov esi, dword ptr [r8]
        add rsi, r13
    redirect_table.letter:
        movzx eax, byte ptr [rdi]
        cmp al, byte ptr [rsi]
        jne @redirect_table.differs
        inc rdi
        inc rsi
        test eax, eax
        jne @redirect_table.letter
        lea rax, [rip + @domain]
        mov rdx, qword ptr [rax + r15*8 + {ORIGINALS}]
        test rdx, rdx
        je @redirect_table.next
        mov rdi, qword ptr [rbx]
        add rdi, rbp
        mov rax, qword ptr [rdi]
        cmp rax, rdx
        je @redirect_table.write
        cmp dword ptr [rbx + 8], {_JUMP_SLOT}
        jne @redirect_table.next
        cmp rax, rdi                    ; not bound yet, if it leads into its own file and to no definition there
        jae @redirect_table.next
        sub rax, rbp
        jb @redirect_table.next
        cmp rax, qword ptr [r8 + 8]
        je @redirect_table.next
    redirect_table.write:
        shl r15d, {_HOOK_BYTES.bit_length() - 1}
        lea rax, [rip + @hooks]
        add r15, rax
        call @write_slot
        jmp @redirect_table.next
    redirect_table.differs:
        inc rdi
        cmp byte ptr [rdi - 1], 0
        jne @redirect_table.differs
        inc r15d
        cmp r15d, {len(HOOKED)}
        jb @redirect_table.name
        jmp @redirect_table.next
    redirect_table.done:
        ret
    """


def _write_slot() -> str:
    def allow(access: int) -> str:
        return f"mov rdi, r8\nand rdi, {-PAGE}\nmov esi, {PAGE}\nmov edx, {access}\n{system_call(MPROTECT)}"

    return f"""
    .routine write_slot                 ; r15 to rdi. A slot that was read-only is made so again.
        .clobbers caller_saved
        mov r8, rdi
        mov esi, {_WAKE_OP}
        xor edx, edx
        xor r10d, r10d
        mov r9d, {_OR_ZERO}
        {system_call(FUTEX)}
        cmp eax, {-errno.EFAULT}
        je @write_slot.read_only
        test eax, eax
        js @write_slot.done             ; a pointer that is not aligned
        mov qword ptr [r8], r15
    write_slot.done:
        ret
    write_slot.read_only:
        {allow(READ_WRITE)}
        test eax, eax
        jne @write_slot.done
        mov qword ptr [r8], r15
        {allow(_READ_ONLY)}
        ret
    """
