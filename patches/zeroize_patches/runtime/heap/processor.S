#include "heap/processor.h"

#define OSXSAVE_AND_AVX (3 << 27)
#define AVX_STATE 0x06
#define AVX512_STATE 0xE6
#define APX_STATE_BIT 19
#define VBMI2_BIT 6

    .section .bss.vector_level, "aw", @nobits
    .globl vector_level
    .hidden vector_level
    .p2align 2
vector_level:
    .zero 4

function detect_vector_level
    movq xmm0, rbx              // not the stack, since it may be a secret
    .cfi_undefined rbx
    save rsi
    mov esi, LEVEL_SSE2
    mov eax, 1
    cpuid
    not ecx
    test ecx, OSXSAVE_AND_AVX
    jne 2f
    xor ecx, ecx
    xgetbv                      // what the kernel has enabled, not what the processor could do
    not eax
    test al, AVX_STATE
    jne 2f
    mov esi, LEVEL_AVX
    test al, AVX512_STATE
    jne 2f
    mov esi, LEVEL_APX
    bt eax, APX_STATE_BIT
    jnc 2f
    mov eax, 7
    cpuid
    mov esi, LEVEL_AVX512
    bt ecx, VBMI2_BIT
    adc esi, 0
2:  mov eax, esi
    mov [rip + vector_level], eax
    restore rsi
    movq rbx, xmm0
    .cfi_restore rbx
    pxor xmm0, xmm0
    ret
end_function detect_vector_level
