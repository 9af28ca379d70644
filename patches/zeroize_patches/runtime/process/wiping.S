#include "heap/assembly.h"
#include "process/offsets.h"

#define PAGE 4096
#define OSXSAVE_AND_AVX (3 << 27)
#define AVX_STATE 0x06
#define AVX512_STATE 0xE6
#define APX_STATE_BIT 19

    .lcomm vector_level, 4

// Asks the processor only when it is needed, since in a virtual machine that takes as long as loading a library.
// It keeps rsi and rdi, and gives the level in eax.
.macro get_level
    mov eax, [rip + vector_level]
    test eax, eax
    jne 9f
    call detect_level
9:
.endm

function detect_level
    mov r8, rbx
    .cfi_register rbx, r8
    mov eax, 1
    cpuid
    mov rbx, r8
    .cfi_restore rbx
    mov r8d, LEVEL_SSE2
    not ecx
    test ecx, OSXSAVE_AND_AVX
    jne 1f
    xor ecx, ecx
    xgetbv                      // what the kernel has enabled, not what the processor could do
    not eax
    test al, AVX_STATE
    jne 1f
    mov r8d, LEVEL_AVX
    test al, AVX512_STATE
    jne 1f
    mov r8d, LEVEL_APX
    bt eax, APX_STATE_BIT
    sbb r8d, 0
1:  mov eax, r8d
    mov [rip + vector_level], eax
    ret
end_function detect_level

function wipe_stack_below
    get_level
    mov r10d, eax
    mov r8, rdi                 // the floor
    mov r9, rsp                 // all is done from here up
1:  mov edx, esi                // how many more empty pages end the wipe
2:  cmp r9, r8
    jbe 7f
    mov rcx, r9
    dec r9
    and r9, -PAGE
    cmp r9, r8
    cmovb r9, r8
    sub rcx, r9
    cmp ecx, PAGE
    jne 6f
    mov rdi, r9
    add rcx, r9
    cmp r10d, LEVEL_AVX
    jb 4f
    .irp n, 0, 1, 2, 3
    vxorps xmm\n, xmm\n, xmm\n
    .endr
3:  .irp half, 0, 128
    .irp n, 0, 1, 2, 3
    vorps ymm\n, ymm\n, [rdi + \half + 32 * \n]
    .endr
    .endr
    add rdi, 256
    cmp rdi, rcx
    jb 3b
    vorps ymm0, ymm0, ymm1
    vorps ymm2, ymm2, ymm3
    vorps ymm0, ymm0, ymm2
    vptest ymm0, ymm0
    jmp 5f
4:  pxor xmm0, xmm0
41: .irp at, 0, 16, 32, 48
    por xmm0, [rdi + \at]
    .endr
    add rdi, 64
    cmp rdi, rcx
    jb 41b
    pxor xmm1, xmm1
    pcmpeqb xmm0, xmm1
    pmovmskb eax, xmm0
    cmp eax, 0xFFFF
5:  mov ecx, PAGE
    jne 6f
    dec edx
    jne 2b
    jmp 7f
6:  mov rdi, r9
    xor eax, eax
    rep stosb
    jmp 1b
7:  cmp r10d, LEVEL_AVX
    jb 8f
    vzeroupper
8:  mov eax, edx
    ret
end_function wipe_stack_below

function extend_stack
    mov rax, rsp
    .cfi_def_cfa_register rax
    mov rsp, rdi
    test byte ptr [rsp], 0
    mov rsp, rax
    .cfi_def_cfa_register rsp
    ret
end_function extend_stack

// With x87, the masks of AVX-512 and the general registers of APX.
function clear_vector_registers
    get_level
    cmp eax, LEVEL_AVX
    jae 1f
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    xorps xmm\n, xmm\n
    .endr
    jmp 3f
1:  vzeroall
    cmp eax, LEVEL_AVX512
    jb 3f
    .irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    vpxord zmm\n, zmm\n, zmm\n
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    kxorw k\n, k\n, k\n
    .endr
    cmp eax, LEVEL_APX
    jb 3f
    .irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    xor r\n\()d, r\n\()d
    .endr
3:  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    pxor mm\n, mm\n             // these are the x87 registers, which hold nothing at a call
    .endr
    emms
    ret
end_function clear_vector_registers

// rsp is at a `struct landing`, and eax is what setjmp is to give.
function land_and_wipe
    .cfi_def_cfa_offset 24
    mov edx, eax
    mov rdi, [rsp]
    mov rcx, [rsp + 8]
    sub rcx, rdi
    xor eax, eax
    rep stosb
    mov eax, edx
    add rsp, 16
    .cfi_def_cfa_offset 8
    pop rdx
    .cfi_def_cfa_offset 0
    .cfi_register rip, rdx
    jmp rdx
end_function land_and_wipe
