/* Functions that an extra call frame would break, and one ordinary function beside them. */
#include "secret.h"
    .intel_syntax noprefix
    .text

.macro function name
    .globl \name
    .type \name, @function
\name:
    .cfi_startproc
.endm

.macro end name
    .cfi_endproc
    .size \name, . - \name
.endm

function ordinary
    movabs r11, SECRET
    mov [rsp - 8], r11
    lea rax, [rdi + 1]
    ret
end ordinary

function return_address
    movabs r11, SECRET
    mov [rsp - 8], r11
    mov rax, [rsp]
    ret
end return_address

function jumps_to_setjmp
    jmp _setjmp@PLT
end jumps_to_setjmp

function jumps_to_vfork
    jmp vfork@PLT
end jumps_to_vfork

/* A setjmp of the library's own, and its longjmp. */
function save_point
    .set slot, 0
    .irp register, rbx, rbp, r12, r13, r14, r15
    mov [rdi + slot], \register
    .set slot, slot + 8
    .endr
    lea rax, [rsp + 8]
    mov [rdi + 48], rax
    mov rax, [rsp]
    mov [rdi + 56], rax
    xor eax, eax
    ret
end save_point

function resume_point
    .set slot, 0
    .irp register, rbx, rbp, r12, r13, r14, r15
    mov \register, [rdi + slot]
    .set slot, slot + 8
    .endr
    mov rsp, [rdi + 48]
    mov eax, esi
    jmp [rdi + 56]
end resume_point

/* long on_other_stack(void *top, long a): works on a stack of the caller's choice, as Go's runtime does. */
function on_other_stack
    push rbp
    .cfi_def_cfa_offset 16
    .cfi_offset rbp, -16
    mov rbp, rsp
    .cfi_def_cfa_register rbp
    mov rsp, rdi
    push rsi
    pop rax
    add rax, rax
    leave
    .cfi_def_cfa rsp, 8
    ret
end on_other_stack

/* void switch_stacks(void **save, void *load): the heart of a coroutine library. */
function switch_stacks
    .irp register, rbx, rbp, r12, r13, r14, r15
    push \register
    .cfi_adjust_cfa_offset 8
    .endr
    mov [rdi], rsp
    mov rsp, rsi
    .irp register, r15, r14, r13, r12, rbp, rbx
    pop \register
    .cfi_adjust_cfa_offset -8
    .endr
    ret
end switch_stacks

    .section .note.GNU-stack, "", @progbits
