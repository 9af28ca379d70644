// What the .S files of this folder share.
#pragma once
#include "heap/assembly.h"
// clang-format off

// Zeroes the frames of the C that has just wiped the stack below them. They start at rax, which is 0 if it did not.
.macro zero_up_to_rsp
    test rax, rax
    je 9f
    mov rdi, rax
    mov rcx, rsp
    sub rcx, rax
    xor eax, eax
    rep stosb
9:
.endm
