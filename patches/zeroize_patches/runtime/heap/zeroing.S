#include "heap/assembly.h"

#define SHORT 256 // up to here, vector stores finish before `rep stosb` has started
#define LINE 64

function zero_bytes
    lea rax, [rsi - 16]
    cmp rax, SHORT - 16
    ja 2f
    pxor xmm0, xmm0
1:  movups [rdi + rax], xmm0
    sub rax, 16
    jg 1b
    movups [rdi], xmm0
    ret
2:  mov rcx, rsi
    xor eax, eax
    rep stosb
    ret
end_function zero_bytes

function copy_bytes
    mov rcx, rdx
    rep movsb
    ret
end_function copy_bytes

function has_nonzero_byte
    xor eax, eax
    xor edx, edx
    cmp rsi, 8
    jb 4f
    cmp qword ptr [rdi], 0      // most pages in use show it at once
    jne 5f
    jmp 2f
1:  .irp at, 64, 48, 32, 16
    or rax, [rdi + rsi - \at]
    or rdx, [rdi + rsi - \at + 8]
    .endr
    sub rsi, LINE
2:  cmp rsi, LINE
    jae 1b
    jmp 4f
3:  or al, [rdi + rsi]
4:  sub rsi, 1
    jae 3b
    or rax, rdx
5:  mov eax, 0
    mov edx, 0
    setne al
    ret
end_function has_nonzero_byte
