// A hook for each function of hooked.h, at even steps: it passes its number on as a fourth argument.
#include "hooked.h"

.macro hook
    .balign HOOK_BYTES, 0xcc
    endbr64
    mov $number, %ecx
    jmp run_hook
    .set number, number + 1
.endm
#define HOOK(name, work) hook;

    .section .text.hooks, "ax"
    .balign HOOK_BYTES
    .globl hooks
    .hidden hooks
    .type hooks, @function
    .set number, 0
hooks:
    .cfi_startproc
    EACH_HOOKED(HOOK)
    .cfi_endproc
