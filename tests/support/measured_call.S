/* Stands in for a function of any signature: repeats the call on the painted stack and captures the registers. */
#include "snapshot.h"
    .intel_syntax noprefix
    .text

.macro general operation, snapshot
    .set slot, 0
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11, rbx, r12, r13, r14, r15
    .ifc \operation, store
    mov [rip + \snapshot + SNAPSHOT_GENERAL + slot], \register
    .else
    mov \register, [rip + \snapshot + SNAPSHOT_GENERAL + slot]
    .endif
    .set slot, slot + 8
    .endr
.endm

.macro vectors with_xsave, without, snapshot
    mov eax, XSAVE_COMPONENTS
    xor edx, edx
    cmp dword ptr [rip + has_xsave], 0
    je 1f
    \with_xsave [rip + \snapshot]
    jmp 2f
1:  \without [rip + \snapshot]
2:
.endm

    .globl measured_call
    .type measured_call, @function
measured_call:
    .cfi_startproc
    push rbp
    .cfi_def_cfa_offset 16
    .cfi_offset rbp, -16
    mov rbp, rsp
    .cfi_def_cfa_register rbp
    .set saved, -24
    .irp register, rbx, r12, r13, r14, r15
    push \register
    .cfi_offset \register, saved
    mov \register, 0x1122334455667700 + saved
    .set saved, saved - 8
    .endr
    general store, before
    vectors xsave, fxsave, before

    /* The copy of the arguments keeps their offset in the page, and so their alignment. */
    lea rsi, [rbp + 16]
    mov edi, esi
    and edi, 0xfff
    add rdi, [rip + argument_page]
    mov [rip + call_top], rdi
    mov ecx, ARGUMENT_BYTES / 8
    rep movsq
    general load, before

    mov rsp, [rip + call_top]
    cmp dword ptr [rip + single_step], 0
    je 3f
    pushfq
    or dword ptr [rsp], TRAP_FLAG
    popfq
3:  call [rip + target]
    pushfq                                  /* into the slot of the return address, which is the caller's own */
    pop qword ptr [rip + after + SNAPSHOT_FLAGS]
    mov [rip + returned_rsp], rsp
    lea rsp, [rbp - 48]
    push 0
    popfq
    general store, after
    vectors xsave, fxsave, after

    fninit
    xor edi, edi
    call report_call
    vectors xrstor, fxrstor, after
    general load, after
    lea rsp, [rbp - 40]
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop \register
    .endr
    .cfi_def_cfa rsp, 8
    ret
    .cfi_endproc
    .size measured_call, . - measured_call

    .globl report_abandoned_call
    .type report_abandoned_call, @function
report_abandoned_call:
    general store, after
    vectors xsave, fxsave, after
    mov edi, 1
    jmp report_call
    .size report_abandoned_call, . - report_abandoned_call

/* Whatever an earlier call left must not pass for "as it was before". */
    .globl paint_registers
    .type paint_registers, @function
paint_registers:
    mov rax, 0x0101010101010101 * PAINT
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movq mm\n, rax
    .endr
    emms
    test edi, edi
    jz 1f
    vzeroupper
1:  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movq xmm\n, rax
    punpcklqdq xmm\n, xmm\n
    .endr
    .irp register, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    mov \register, rax
    .endr
    ret
    .size paint_registers, . - paint_registers

    .section .note.GNU-stack, "", @progbits
