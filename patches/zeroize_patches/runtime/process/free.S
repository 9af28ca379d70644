// Most blocks are small, and glibc's header gives their size without a call.
#include "heap/assembly.h"
#include "process/offsets.h"

#define SMALLEST_CHUNK 32 // a block with its header
#define SMALL_CHUNK 512   // one that has a mapping to itself is larger
#define CACHE_KEY 8       // a block that has it here may have been freed already

    .text
    .globl free
    .type free, @function
    .p2align 6
free:
    .cfi_startproc
    endbr64
    test rdi, rdi
    je 2f
    mov r11, [rip + routes + ROUTES_FAST_FREE]
    test r11, r11
    je measure_and_free
    mov rcx, [rdi - 8]
    and rcx, -16
    sub rcx, SMALLEST_CHUNK
    cmp rcx, SMALL_CHUNK - SMALLEST_CHUNK
    ja measure_and_free
    mov rsi, [rip + routes + ROUTES_CACHE_KEY]
    cmp rsi, [rdi + CACHE_KEY]
    je measure_and_free
    add ecx, SMALLEST_CHUNK - 8 - 16
    xor eax, eax
    pxor xmm0, xmm0
1:  .rept 4                     // from the end. A spare store at the start costs less than a branch.
    movups [rdi + rcx], xmm0
    sub ecx, 16
    cmovl ecx, eax
    .endr
    jge 1b
    movups [rdi], xmm0
    jmp r11
2:  ret
end_function free
