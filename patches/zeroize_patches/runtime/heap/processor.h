// Which vector registers there are. Only assembly reads this.
#pragma once
#include "heap/assembly.h"
// clang-format off

#define LEVEL_SSE2 1
#define LEVEL_AVX 2
#define LEVEL_AVX512 3
#define LEVEL_FAST_AVX512 4 // from Ice Lake on, loads of 64 bytes do not slow the clock
#define LEVEL_APX 5

// Gives the level in eax, and keeps all but rcx and rdx. The processor is asked only when that is first needed, since
// in a virtual machine it can take as long as loading a library.
.macro get_vector_level
    mov eax, [rip + vector_level]
    test eax, eax
    jne 9f
    call detect_vector_level
9:
.endm
