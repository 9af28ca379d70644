#include "heap/processor.h"

#define SHORT 256 // up to here, vector stores finish before `rep stosb` has started
#define CHUNK 256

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

// Runs `or_chunk` over rsi bytes at rdi: the first and the last chunk where they lie, and the rest aligned.
.macro scan or_chunk
    lea rdx, [rdi + rsi - CHUNK]
    \or_chunk rdx
1:  \or_chunk rdi
    add rdi, CHUNK
    and rdi, -64
    cmp rdi, rdx
    jb 1b
.endm

.macro or_by_64 at
    vporq zmm0, zmm0, [\at]
    vporq zmm1, zmm1, [\at + 64]
    vporq zmm2, zmm2, [\at + 128]
    vporq zmm3, zmm3, [\at + 192]
.endm

.macro or_by_32 at
    .irp half, 0, 128
    .irp n, 0, 1, 2, 3
    vorps ymm\n, ymm\n, [\at + \half + 32 * \n]
    .endr
    .endr
.endm

.macro or_by_16 at
    .irp quarter, 0, 64, 128, 192
    .irp n, 0, 1, 2, 3
    movups xmm4, [\at + \quarter + 16 * \n]
    por xmm\n, xmm4
    .endr
    .endr
.endm

// `wipe_stack_below` counts on it to keep r8 to r11.
function has_nonzero_byte
    cmp rsi, CHUNK
    jb .Lshort
    cmp qword ptr [rdi], 0      // most pages in use show it at once
    jne .Ldone
    get_vector_level
    cmp eax, LEVEL_AVX
    jb .Lsse2
    .irp n, 0, 1, 2, 3
    vxorps xmm\n, xmm\n, xmm\n
    .endr
    cmp eax, LEVEL_FAST_AVX512
    jb .Lavx
    scan or_by_64
    vporq zmm0, zmm0, zmm1
    vporq zmm2, zmm2, zmm3
    vextracti64x4 ymm1, zmm0, 1
    vextracti64x4 ymm3, zmm2, 1
    jmp .Lcombine
.Lavx:
    scan or_by_32
.Lcombine:
    vorps ymm0, ymm0, ymm1
    vorps ymm2, ymm2, ymm3
    vorps ymm0, ymm0, ymm2
    vptest ymm0, ymm0
    .irp n, 0, 1, 2, 3
    vxorps xmm\n, xmm\n, xmm\n
    .endr
    vzeroupper
    jmp .Ldone
.Lsse2:
    .irp n, 0, 1, 2, 3
    pxor xmm\n, xmm\n
    .endr
    scan or_by_16
    .irp n, 1, 2, 3
    por xmm0, xmm\n
    pxor xmm\n, xmm\n
    .endr
    pcmpeqb xmm0, xmm1
    pmovmskb eax, xmm0
    pxor xmm0, xmm0
    pxor xmm4, xmm4
    cmp eax, 0xFFFF
    jmp .Ldone
.Lshort:
    xor eax, eax
    jmp 2f
1:  or rax, [rdi + rsi]
2:  sub rsi, 8
    jae 1b
    add rsi, 8
    jmp 4f
3:  or al, [rdi + rsi]
4:  sub rsi, 1
    jae 3b
    test rax, rax
.Ldone:
    mov eax, 0
    setne al
    ret
end_function has_nonzero_byte
