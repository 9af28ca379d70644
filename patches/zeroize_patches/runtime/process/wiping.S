#include "heap/processor.h"
#include "heap/zeroing.h"

#define PAGE_BITS 12
#define PAGE (1 << PAGE_BITS)

function wipe_stack_below
    get_vector_level            // now, since to find it takes stack
    mov r8, rdi                 // the floor
    lea r9, [rsp - 8]           // all is done from here up
    mov qword ptr [r9], 0
    mov r11d, esi
    shl r11, PAGE_BITS
    mov rax, r9
1:  and rax, -PAGE              // the lowest page that held something
    sub rax, r11
    mov r10, rax                // where the wipe would end but for the floor, which may be below zero
    mov rdi, r8
    cmp rdi, r10
    cmovl rdi, r10
    mov rsi, r9
    sub rsi, rdi
    jle 3f
    mov r9, rdi
    cmp rsi, CHUNK
    jb 2f
    call zero_used_chunks
    test rax, rax
    jne 1b
    jmp 3f
2:  call zero_bytes
3:  mov rax, r10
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
