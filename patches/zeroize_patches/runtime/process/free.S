// Most blocks are small, and glibc's header gives their size without a call.
#include "heap/assembly.h"
#include "process/offsets.h"

#define SMALLEST_CHUNK 32 // a block with its header
#define TINY_CHUNK 80     // of OpenSSL's blocks, six in seven
#define SMALL_CHUNK 1024  // one that has a mapping to itself takes over half a page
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
    sub rcx, SMALLEST_CHUNK     // the block ends 24 bytes after this offset
    cmp rcx, SMALL_CHUNK - SMALLEST_CHUNK
    ja measure_and_free         // before the block is read, since a large one may start with a guard page
    mov rsi, [rip + routes + ROUTES_CACHE_KEY]
    cmp rsi, [rdi + CACHE_KEY]
    je measure_and_free
    pxor xmm0, xmm0
    cmp rcx, TINY_CHUNK - SMALLEST_CHUNK
    ja 3f
    mov eax, ecx                // five stores, which overlap in a smaller block, cost less than a branch
    shr eax, 2
    movups [rdi], xmm0
    movups [rdi + rax + 4], xmm0
    movups [rdi + 2 * rax + 8], xmm0
    movups [rdi + rcx], xmm0
    movups [rdi + rcx + 8], xmm0
    jmp r11
2:  ret

3:  movups [rdi + rcx + 8], xmm0
4:  .irp at, 0, 16, 32, 48
    movups [rdi + rcx - \at], xmm0
    .endr
    sub ecx, 64
    cmp ecx, 64
    jge 4b
    .irp at, 0, 16, 32, 48
    movups [rdi + \at], xmm0
    .endr
    jmp r11
end_function free
