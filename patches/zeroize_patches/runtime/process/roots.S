// The first function of a thread's stack. A walk that arrives here has shown that the thread is on that stack.
#include "heap/assembly.h"
#include "process/offsets.h"

// A thread's function starts this far down, so that its frame lies below those that run the last destructor.
#define GAP 520

function enter_main
    endbr64
    lea r10, [rsp + 8]
    mov rax, [rip + thread@GOTTPOFF]
    mov fs:[rax + THREAD_OWN_ROOT], r10
    jmp [rip + real_main]
end_function enter_main

function enter_thread
    endbr64
    sub rsp, GAP
    .cfi_adjust_cfa_offset GAP
    mov rsi, rsp
    call begin_thread
    mov rdi, rdx
    call rax
    add rsp, GAP
    .cfi_adjust_cfa_offset -GAP
    ret
end_function enter_thread
