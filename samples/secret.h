/* The secret that the samples leave behind and that the tests look for. */
#pragma once

#define SECRET 0x5ec2e7d1c0def00d

#ifndef __ASSEMBLER__
#define INLINE static inline __attribute__((always_inline))
#define INTERNAL static __attribute__((noinline))

INLINE void secret_to_registers(void) {
    __asm__ volatile("movabs %0, %%rax\n"
                     ".irp r, rcx, rdx, rsi, rdi, r8, r9, r10, r11\n mov %%rax, %%\\r\n .endr\n"
                     ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
                     "movq %%rax, %%xmm\\n\n punpcklqdq %%xmm\\n, %%xmm\\n\n .endr\n"
                     :
                     : "i"(SECRET)
                     : "rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "xmm0", "xmm1", "xmm2", "xmm3",
                       "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14",
                       "xmm15");
}

INLINE void secret_to_memory(volatile unsigned long *words, unsigned long count) {
    /* Through rax, which no callee saves: a callback or the caller would otherwise keep a copy. */
    for (unsigned long n = 0; n < count; n++)
        __asm__ volatile("movabs %1, %%rax\n mov %%rax, %0" : "=m"(words[n]) : "i"(SECRET) : "rax");
}

/* Leaves the secret in `bytes` of the current frame, and in the general and SSE scratch registers. */
#define LEAK(bytes) \
    do { \
        volatile unsigned long leaked[(bytes) / 8]; \
        secret_to_memory(leaked, (bytes) / 8); \
        secret_to_registers(); \
    } while (0)
#endif
