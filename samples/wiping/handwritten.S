/* Nothing here has unwind information. */
#include "secret.h"
    .intel_syntax noprefix
    .text

.macro function name
    .globl \name
    .type \name, @function
\name:
.endm

.macro end name
    .size \name, . - \name
.endm

.macro leak offset
    movabs r11, SECRET
    mov [rsp + \offset], r11
    movq xmm9, r11
.endm

/* The next three are NOTYPE with size 0, as Jasmin's exports are. */
    .globl untyped
untyped:
    sub rsp, 200
    leak 0
    mov rax, [rsp + 208]
    add rax, rdi
    add rsp, 200
    ret

    .globl rsp_in_register
rsp_in_register:
    mov r10, rsp
    lea rsp, [rsp - 1000]
    and rsp, -64
    leak 0
    lea rax, [rdi + 1]
    mov rsp, r10
    ret

    .globl rsp_on_stack
rsp_on_stack:
    mov rax, rsp
    lea rsp, [rsp - 2000]
    and rsp, -32
    mov [rsp + 64], rax
    leak 0
    call .Lsubroutine
    lea rax, [rdi + 2]
    mov rsp, [rsp + 64]
    ret
.Lsubroutine:
    leak -120
    ret

function red_zone
    leak -128
    lea rax, [rdi + 3]
    ret
end red_zone

function probed_frame
    lea rcx, [rsp - 0x8000]
1:  sub rsp, 0x1000
    or qword ptr [rsp], 0
    cmp rsp, rcx
    jne 1b
    leak 0
    lea rax, [rdi + 4]
    add rsp, 0x8000
    ret
end probed_frame

/* As SHA-2 does in assembly. */
function stepping_frame
    push rbp
    mov rbp, rsp
    mov eax, edi
1:  lea rsp, [rsp - 64]
    leak 0
    dec edi
    jnz 1b
    leave
    ret
end stepping_frame

function falls_through
    add rdi, 100
end falls_through
function fallen_into
    sub rsp, 600
    leak 0
    lea rax, [rdi + 5]
    add rsp, 600
    ret
end fallen_into

function reads_text
    lea rax, [rip + .Lconstants]
    mov rax, [rax + 8 * rdi]
    leak -8
    ret
end reads_text

/* Data that reads as code: a frame, calls and returns. Then an exported table with no type: SHA-512's constants. */
    .balign 8
.Lconstants:
    .quad 0xc300001000ec8148, 0xc3c3c3fffffff3e8, 0xffffffffffffffff
    .globl table_in_text
table_in_text:
    .quad 0x428a2f98d728ae22, 0x7137449123ef65cd, 0xb5c0fbcfec4d3b2f, 0xe9b5dba58189dbbc

function dirty_char
    leak -8
    mov rax, r11
    mov al, dil
    ret
end dirty_char

function dirty_short
    leak -8
    mov rax, r11
    mov ax, di
    ret
end dirty_short

function dirty_int
    leak -8
    mov rax, r11
    shl rax, 32
    or rax, rdi
    ret
end dirty_int

function dirty_float
    leak -8
    punpcklqdq xmm9, xmm9
    movss xmm9, xmm0
    movaps xmm0, xmm9
    ret
end dirty_float

function compares
    leak -8
    cmp rdi, rsi
    ret
end compares

    .section .note.GNU-stack, "", @progbits
