/* Exports that do not keep to the psABI, beside one that does. */
#include "secret.h"
    .intel_syntax noprefix
    .text

.macro function name
    .globl \name
    .type \name, @function
    .p2align 4
\name:
.endm

function ordinary
    movabs r11, SECRET
    mov [rsp - 8], r11
    lea rax, [rdi + 1]
    ret

/* As LLVM's preserve_none: the caller has saved all that it needs. */
function saves_nothing
    mov rbp, rdi
    lea rbx, [rbp + 1]
    lea rax, [rbx + rbp]
    ret

function jumps_to_saves_nothing
    inc rdi
    jmp saves_nothing@PLT

function argument_in_rbp
    lea rax, [rdi]
    imul rax, rbp
    ret

function argument_in_r11
    mov rax, [r11]
    ret

function __regcall3__pair
    lea rax, [rdi + 1]
    lea rcx, [rdi + 2]
    ret

    .section .note.GNU-stack, "", @progbits
