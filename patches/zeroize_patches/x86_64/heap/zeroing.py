"""Zeroing and copying memory without touching the pages that the program never touched.

Reading such a page costs no memory, so each page is read first and written only if it holds something. After a run of
empty pages, the rest of a large range is handed back to the kernel, which also drops what it has swapped out.
"""

from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.system import MADVISE, SIGPROCMASK, saving

_SHORT = 256  # up to here, vector stores finish before `rep stosb` has started
_LINE = 64
_EMPTY_RUN = 8  # pages
_WORTH_A_SYSTEM_CALL = 64 * PAGE
_MADV_DONTNEED = 4
_SIG_BLOCK, _NO_SUCH_HOW, _SIGNAL_SET_BYTES, _EFAULT = 0, 99, 8, 14


def zero_block() -> str:
    push, pop = saving("rdi", "rsi", "rdx")
    line = "\n".join(
        f"or rax, qword ptr [rdi + r10 - {at}]\nor r11, qword ptr [rdi + r10 - {at - 8}]" for at in range(_LINE, 0, -16)
    )
    return f"""
    .routine zero_block                 ; rcx bytes at rdi
        .clobbers rax, rcx, r8, r9, r10, r11
        lea rax, [rcx - 16]
        cmp rax, {_SHORT - 16}
        ja @zero_block.other
        pxor xmm0, xmm0
    zero_block.short:
        movups xmmword ptr [rdi + rax], xmm0
        sub rax, 16
        jg @zero_block.short
        movups xmmword ptr [rdi], xmm0
        ret
    zero_block.other:
        cmp rcx, {PAGE}
        ja @zero_block.pages
        mov r11, rdi
        xor eax, eax
        rep stosb byte ptr [rdi], al
        mov rdi, r11
        ret
    zero_block.pages:
        {push}
        lea r8, [rdi + rcx]
    zero_block.used:
        xor r9d, r9d                    ; empty pages in a row
    zero_block.next:
        cmp rdi, r8
        jae @zero_block.done
        {_to_end_of_page("r8")}
        cmp rcx, 8
        jb @zero_block.scan
        cmp qword ptr [rdi], 0          ; most pages in use show it at once
        jne @zero_block.write
    zero_block.scan:
        call @holds_something
        je @zero_block.empty
    zero_block.write:
        xor eax, eax
        rep stosb byte ptr [rdi], al
        jmp @zero_block.used
    zero_block.empty:
        add rdi, rcx
        inc r9
        cmp r9, {_EMPTY_RUN}
        jne @zero_block.next
        mov rsi, r8
        call @discard
        jne @zero_block.next
        add rdi, rsi
        jmp @zero_block.next
    zero_block.done:
        {pop}
        ret

    .routine holds_something            ; ZF is clear if any of the rcx bytes at rdi is set. It zeroes rax and r11.
        .clobbers rax, r10, r11
        mov r10, rcx
        xor eax, eax
        xor r11d, r11d
        jmp @holds_something.lines
    holds_something.line:               ; no early exit, so the time does not tell where the first such byte is
        {line}
        sub r10, {_LINE}
    holds_something.lines:
        cmp r10, {_LINE}
        jae @holds_something.line
        jmp @holds_something.bytes
    holds_something.byte:
        or al, byte ptr [rdi + r10]
    holds_something.bytes:
        sub r10, 1
        jae @holds_something.byte
        or rax, r11
        mov eax, 0
        mov r11d, 0
        ret

    .routine discard                    ; the whole pages from rdi, a page's start, to rsi. If ZF, rsi bytes are gone.
        .clobbers rax, rcx, rdx, rsi, r11
        and rsi, {-PAGE}
        sub rsi, rdi
        cmp rsi, {_WORTH_A_SYSTEM_CALL}
        jl @discard.done
        mov edx, {_MADV_DONTNEED}
        mov eax, {MADVISE}
        syscall                         ; it fails on locked memory
        test eax, eax
    discard.done:
        ret
    """


def copy_block() -> str:
    return f"""
    .routine copy_block                 ; rcx bytes from rsi to rdi
        .clobbers rax, rcx, rsi, rdi, r8, r10, r11
        cmp rcx, {PAGE}
        ja @copy_block.pages
        rep movsb byte ptr [rdi], byte ptr [rsi]
        ret
    copy_block.pages:
        lea r8, [rdi + rcx]
    copy_block.next:
        {_to_end_of_page("r8")}
        xchg rsi, rdi
        call @holds_something
        xchg rsi, rdi
        jne @copy_block.copy
        call @holds_something
        jne @copy_block.copy
        add rdi, rcx
        add rsi, rcx
        xor ecx, ecx
    copy_block.copy:
        rep movsb byte ptr [rdi], byte ptr [rsi]
        cmp rdi, r8
        jb @copy_block.next
        ret
    """


def zero_stack() -> str:
    """A program may have put guard pages of its own in a stack, so the kernel is asked before each page is used."""
    return f"""
    .routine zero_stack                 ; from rdi up to rsi, which may be as high as 16 below the caller's rsp
        mov r8, rdi
        mov rdi, rsi
    zero_stack.used:
        xor r9d, r9d                    ; empty pages in a row
    zero_stack.next:
        cmp rdi, r8
        jbe @zero_stack.done
        mov r11, rdi
        dec rdi
        and rdi, {-PAGE}
        cmp rdi, r8
        cmovb rdi, r8
        sub r11, rdi
        movq xmm0, r11                  ; a system call destroys rcx and r11, and the stack is not to be used
        call @is_readable
        jne @zero_stack.empty
        movq rcx, xmm0
        call @holds_something
        je @zero_stack.empty
        cmp rcx, {_SIGNAL_SET_BYTES}
        jb @zero_stack.write
        call @is_writable
        jne @zero_stack.used
    zero_stack.write:
        movq rcx, xmm0
        mov rdx, rdi
        xor eax, eax
        rep stosb byte ptr [rdi], al
        mov rdi, rdx
        jmp @zero_stack.used
    zero_stack.empty:
        inc r9
        cmp r9, {_EMPTY_RUN}
        jne @zero_stack.next
        mov r10, rdi
        mov rsi, rdi
        lea rdi, [r8 + {PAGE - 1}]
        and rdi, {-PAGE}
        call @discard
        cmovne rdi, r10
        jmp @zero_stack.next
    zero_stack.done:
        ret

    .routine is_readable                ; ZF if rdi is, which it keeps. The kernel reads the set, then refuses the call.
        mov rsi, rdi
        mov edi, {_NO_SUCH_HOW}
        xor edx, edx
        mov r10d, {_SIGNAL_SET_BYTES}
        mov eax, {SIGPROCMASK}
        syscall
        mov rdi, rsi
        cmp eax, {-_EFAULT}
        sete al
        test al, al
        ret

    .routine is_writable                ; ZF if rdi is, which it keeps. The kernel stores the signal mask there.
        mov rdx, rdi
        mov edi, {_SIG_BLOCK}
        xor esi, esi
        mov r10d, {_SIGNAL_SET_BYTES}
        mov eax, {SIGPROCMASK}
        syscall
        mov rdi, rdx
        test eax, eax
        ret
    """


def _to_end_of_page(end: str) -> str:
    """Sets rcx to the bytes from rdi to the end of its page, or to `end` if that comes first."""
    return f"""
        lea rcx, [rdi + {PAGE}]
        and rcx, {-PAGE}
        cmp rcx, {end}
        cmova rcx, {end}
        sub rcx, rdi
    """
