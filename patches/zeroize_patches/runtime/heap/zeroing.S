#include "heap/processor.h"
#include "heap/zeroing.h"

#define SHORT 256 // up to here, vector stores finish before `rep stosb` has started

function zero_bytes
    lea rax, [rsi - 16]
    cmp rax, SHORT - 16
    ja 2f
    pxor xmm0, xmm0
1:  movups [rdi + rax], xmm0
    sub rax, 16
    jg 1b
    movups [rdi], xmm0
    ret
2:  mov rcx, rsi
    xor eax, eax
    rep stosb
    ret
end_function zero_bytes

function copy_bytes
    mov rcx, rdx
    rep movsb
    ret
end_function copy_bytes

function has_nonzero_byte
    xor eax, eax
    xor edx, edx
    cmp rsi, 32
    jb 4f
    cmp qword ptr [rdi], 0      // most pages in use show it at once
    jne 5f
    sub rsi, 32
1:  or rax, [rdi + rsi]
    or rdx, [rdi + rsi + 8]
    or rax, [rdi + rsi + 16]
    or rdx, [rdi + rsi + 24]
    sub rsi, 32
    jae 1b
    add rsi, 32
    jmp 4f
3:  or al, [rdi + rsi]
4:  sub rsi, 1
    jae 3b
    or rax, rdx
5:  mov eax, 0
    mov edx, eax
    setne al
    ret
end_function has_nonzero_byte

// Zeroes each chunk from rdx down to rdi that `test` finds in use. Those at the two ends are taken where they lie.
.macro zero_chunks test, store, zero, width
1:  \test
    jne 3f
2:  cmp rdx, rdi
    je .Lzeroed\@
    dec rdx
    and rdx, -CHUNK
    cmp rdx, rdi
    jae 1b
    mov rdx, rdi
    jmp 1b
3:  .set at, 0
    .rept CHUNK / \width
    \store [rdx + at], \zero
    .set at, at + \width
    .endr
    mov rax, rdx
    jmp 2b
.Lzeroed\@:
.endm

// Gathers the chunk in the first of two registers. It reads downwards, as the chunks go.
.macro or_chunk load, or, first, second, width
    \load \first, [rdx + CHUNK - \width]
    \load \second, [rdx + CHUNK - 2 * \width]
    .set at, CHUNK - 2 * \width
    .rept CHUNK / \width / 2 - 1
    .set at, at - 2 * \width
    \or \first, \first, [rdx + at + \width]
    \or \second, \second, [rdx + at]
    .endr
    \or \first, \first, \second
.endm

.macro test_by_64
    or_chunk vmovdqu64, vporq, zmm0, zmm1, 64
    vextracti64x4 ymm1, zmm0, 1
    vorps ymm0, ymm0, ymm1
    vptest ymm0, ymm0
.endm

.macro test_by_32
    or_chunk vmovups, vorps, ymm0, ymm1, 32
    vptest ymm0, ymm0
.endm

.macro test_by_16
    pxor xmm0, xmm0
    .set at, CHUNK
    .rept CHUNK / 16
    .set at, at - 16
    movups xmm1, [rdx + at]
    por xmm0, xmm1
    .endr
    pcmpeqb xmm0, xmm2
    pmovmskb ecx, xmm0
    cmp ecx, 0xFFFF
.endm

// `wipe_stack_below` counts on it to keep r8 to r11.
function zero_used_chunks
    get_vector_level
    mov ecx, eax
    lea rdx, [rdi + rsi - CHUNK]
    xor eax, eax
    cmp ecx, LEVEL_AVX
    jb .Lsse2
    vxorps xmm2, xmm2, xmm2
    cmp ecx, LEVEL_FAST_AVX512
    jb .Lavx
    zero_chunks test_by_64, vmovdqu64, zmm2, 64
.Lclear:
    vxorps xmm0, xmm0, xmm0
    vxorps xmm1, xmm1, xmm1
    vzeroupper
    ret
.Lavx:
    zero_chunks test_by_32, vmovups, ymm2, 32
    jmp .Lclear
.Lsse2:
    pxor xmm2, xmm2
    zero_chunks test_by_16, movups, xmm2, 16
    pxor xmm0, xmm0
    pxor xmm1, xmm1
    xor ecx, ecx
    ret
end_function zero_used_chunks
