"""Adds what a call left to the tally. The row is in r12, the thread in r13, the caller's rsp in r14."""

from .layout import BLOCK, EDGE, MAP_BLOCKS, PAINT, SNAPSHOT_BYTES, WORD, Find, Row, Secret, Tally, Thread

PAINTED_WORD = int.from_bytes(bytes([PAINT]) * WORD, "little", signed=True)
_ALL_EQUAL = 0xFFFF


def routines() -> str:
    return f"""
    .routine compare                    ; ebp becomes non-zero if the call left anything
        .outermost
        xor ebp, ebp
        call @compare_registers
        call @compare_stack
        call @find_secrets
        test ebp, ebp
        je @compare.done
        lock inc qword ptr [r12 + {Row.DIRTY_CALLS}]
    compare.done:
        lock inc qword ptr [r12 + {Row.RETURNED}]
        ret

    .routine raise                      ; the counter at rdi to at least rdx
        .outermost
        mov rax, qword ptr [rdi]
    raise.again:
        cmp rax, rdx
        jae @raise.done
        lock cmpxchg qword ptr [rdi], rdx
        jne @raise.again
    raise.done:
        ret
    {_compare_registers()}
    {_compare_stack()}
    {_find_secrets()}
    """


def _compare_registers() -> str:
    return f"""
    .routine compare_registers
        .outermost
        xor ecx, ecx
    compare_registers.next:
        movdqa xmm0, xmmword ptr [r13 + rcx*8 + {Thread.AFTER}]
        pxor xmm1, xmm1
        pcmpeqb xmm1, xmm0
        pcmpeqb xmm0, xmmword ptr [r13 + rcx*8 + {Thread.BEFORE}]
        por xmm0, xmm1
        pmovmskb eax, xmm0
        xor eax, {_ALL_EQUAL}
        je @compare_registers.clean
        lock or word ptr [r12 + rcx + {Row.LEFT}], ax
        and ax, word ptr [r12 + rcx + {Row.JUDGED}]
        or ebp, eax
    compare_registers.clean:
        add ecx, 2
        cmp ecx, {SNAPSHOT_BYTES // 8}
        jb @compare_registers.next
        ret
    """


def _compare_stack() -> str:
    """Leaves the depth of the deepest residue in r15."""
    rest_of_block = "\n".join(
        f"movdqu xmm1, xmmword ptr [rsi + {at}]\npcmpeqb xmm1, xmm7\npand xmm0, xmm1" for at in range(16, BLOCK, 16)
    )
    return f"""
    .routine compare_stack
        .outermost
        mov eax, {PAINTED_WORD}
        movd xmm7, eax
        pshufd xmm7, xmm7, 0
        mov dword ptr [r14 - 8], eax    ; the return address is the caller's own doing
        mov dword ptr [r14 - 4], eax
        xor r8d, r8d                    ; bytes of residue
        mov r9d, 8                      ; the deepest change
        xor r15d, r15d
        mov rsi, r14
        mov r10, r14
        sub r10, qword ptr [r13 + {Thread.LENGTH}]
    compare_stack.block:
        cmp rsi, r10
        jbe @compare_stack.count
        sub rsi, {BLOCK}
        movdqu xmm0, xmmword ptr [rsi]
        pcmpeqb xmm0, xmm7
        {rest_of_block}
        pmovmskb eax, xmm0
        cmp eax, {_ALL_EQUAL}
        je @compare_stack.block
        mov rdx, r8
        lea rdi, [rsi + {BLOCK}]
    compare_stack.byte:
        dec rdi
        movzx eax, byte ptr [rdi]
        cmp eax, {PAINT}
        je @compare_stack.judged
        mov r9, r14
        sub r9, rdi
        test eax, eax
        je @compare_stack.judged
        inc r8
        mov r15, r9
    compare_stack.judged:
        cmp rdi, rsi
        ja @compare_stack.byte
        cmp rdx, r8
        je @compare_stack.block
        lea rax, [r15 - 1]
        shr rax, {BLOCK.bit_length() - 1}
        mov ecx, {MAP_BLOCKS - 1}
        cmp rax, rcx
        cmova rax, rcx
        lock bts qword ptr [r12 + {Row.MAP}], rax
        jmp @compare_stack.block
    compare_stack.count:
        or ebp, r8d
        lea rdi, [r12 + {Row.STACK_BYTES}]
        mov rdx, r8
        call @raise
        lea rdi, [r12 + {Row.DEPTH}]
        mov rdx, r9
        call @raise
        add r9, {EDGE}
        cmp r9, qword ptr [r13 + {Thread.LENGTH}]
        jbe @compare_stack.done
        lock inc qword ptr [r12 + {Row.TOO_DEEP}]
    compare_stack.done:
        ret
    """


def _find_secrets() -> str:
    """For each secret (r8) and its find (r9), gathers a bit in r10 for each word that is seen."""
    return f"""
    .routine find_secrets
        .outermost
        mov r8, qword ptr [rip + @tally]
        push qword ptr [r8 + {Tally.SECRET_COUNT}]
        add r8, {Tally.SECRETS}
        lea r9, [r12 + {Row.FINDS}]
    find_secrets.secret:
        dec qword ptr [rsp]
        js @find_secrets.done
        xor r10d, r10d
        xor r11d, r11d
    find_secrets.register:
        mov eax, dword ptr [r13 + r11*4 + {Thread.AFTER}]
        cmp eax, dword ptr [r13 + r11*4 + {Thread.BEFORE}]
        je @find_secrets.next_register
        call @match
        je @find_secrets.next_register
        lock bts dword ptr [r9 + {Find.REGISTERS}], r11d
    find_secrets.next_register:
        inc r11d
        cmp r11d, {SNAPSHOT_BYTES // WORD}
        jb @find_secrets.register
        lea r11, [r15 + {WORD - 1}]     ; the depth; a word may start with bytes that are zero
        cmp r11, qword ptr [r13 + {Thread.LENGTH}]
        cmova r11, r15
    find_secrets.place:
        cmp r11, {WORD}
        jb @find_secrets.count
        mov rsi, r14
        sub rsi, r11
        mov eax, dword ptr [rsi]
        call @match
        je @find_secrets.next_place
        lea rdi, [r9 + {Find.DEPTH}]
        mov rdx, r11
        call @raise
        mov rcx, qword ptr [r8 + {Secret.LENGTH}]
        cmp rcx, r11
        ja @find_secrets.next_place
        lea rdi, [r8 + {Secret.BYTES}]
        repe cmpsb byte ptr [rsi], byte ptr [rdi]
        jne @find_secrets.next_place
        mov byte ptr [r9 + {Find.WHOLE}], 1
    find_secrets.next_place:
        dec r11
        jmp @find_secrets.place
    find_secrets.count:
        xor edx, edx
    find_secrets.bit:
        shr r10, 1
        adc edx, 0
        test r10, r10
        jne @find_secrets.bit
        or ebp, edx
        lea rdi, [r9 + {Find.WORDS}]
        call @raise
        add r8, {Secret.SIZE}
        add r9, {Find.SIZE}
        jmp @find_secrets.secret
    find_secrets.done:
        pop rax
        ret

    .routine match                      ; clears ZF if eax is a word of the secret, in either byte order
        .outermost
        xor edi, edi
        test eax, eax
        je @match.done
        cmp eax, {PAINTED_WORD}
        je @match.done
        mov edx, eax
        bswap edx
        mov rcx, qword ptr [r8 + {Secret.WORD_COUNT}]
    match.word:
        dec rcx
        js @match.done
        cmp eax, dword ptr [r8 + rcx*4 + {Secret.WORDS}]
        je @match.found
        cmp edx, dword ptr [r8 + rcx*4 + {Secret.WORDS}]
        jne @match.word
    match.found:
        bts rdi, rcx
        jmp @match.word
    match.done:
        or r10, rdi
        test rdi, rdi
        ret
    """
