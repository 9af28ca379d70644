#include "heap/processor.h"

#define PAGE_BITS 12
#define PAGE (1 << PAGE_BITS)

function wipe_stack_below
    mov r8, rdi                 // the floor
    lea r9, [rsp - 8]           // all is done from here up
    mov qword ptr [r9], 0
    mov r11d, esi
1:  mov r10d, r11d              // how many more empty pages end the wipe
2:  cmp r9, r8
    jbe 4f
    mov rcx, r9
    dec r9
    and r9, -PAGE
    cmp r9, r8
    cmovb r9, r8
    sub rcx, r9
    cmp ecx, PAGE
    jne 3f
    mov rdi, r9
    mov esi, ecx
    call has_nonzero_byte
    mov ecx, PAGE
    test al, al
    jne 3f
    dec r10d
    je 4f
    lea eax, [r10 + 1]
    cmp eax, r11d
    jne 2b
    mov rsi, r10                // after one empty page the rest mostly are, and one scan of them all is quicker
    shl rsi, PAGE_BITS
    mov rdi, r9
    sub rdi, rsi
    cmp rdi, r8
    jl 2b
    call has_nonzero_byte
    test al, al
    jne 2b
    xor r10d, r10d
    jmp 4f
3:  mov rdi, r9
    xor eax, eax
    rep stosb
    jmp 1b
4:  mov eax, r10d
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
    get_vector_level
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
