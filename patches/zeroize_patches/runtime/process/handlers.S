// Runs a signal's handler, and wipes what the signal left.
//
// The handler starts with no register of the interrupted code, so it cannot spill one. Its frames are zeroed as it
// returns. The kernel's frame above them holds the interrupted registers, and is needed until the kernel has loaded
// them again. So the thread is made to resume in `resume_wiping`, as if the interrupted code had called it from beyond
// its red zone:
//
//     interrupted rsp ->  | red zone | rip | rdi | rcx | rax |  <- rsp in resume_wiping
#include "process/assembly.h"
#include "process/offsets.h"

#define CONTEXT (HANDLER_BYTES + 8)
#define USER_64_BIT 0x33
#define FRAME_MOVE 64           // keeps the alignment that xrstor needs
#define FRAME_POINTER_REACH (1 << 20)

function thunks
    .set index, 0
    .rept THUNKS
    endbr64
    mov r11d, offset index
    jmp on_signal
    .balign THUNK_BYTES
    .set index, index + 1
    .endr
end_function thunks

// The kernel passes the context in rdx, with or without SA_SIGINFO.
function on_signal
    lea rax, [rip + handlers]
    mov r11, [rax + r11 * 8]
    lea rax, [rsp + 8]
    cmp rax, rdx
    jne 1f                      // called by another handler
    cmp dword ptr [rip + watched_key_bits], 0
    jne interrupt_isolated_call
    jmp run_handler
1:  xor eax, eax
    jmp r11
end_function on_signal

// The handler is in r11. Every register is free, since the kernel will load them all.
function run_handler
    sub rsp, HANDLER_BYTES
    .cfi_adjust_cfa_offset HANDLER_BYTES
    mov [rsp + HANDLER_FUNCTION], r11
    mov edi, edi
    mov [rsp + HANDLER_SIGNAL], rdi
    mov [rsp + HANDLER_INFO], rsi
    .irp register, ebx, ecx, r8d, r9d, r10d, r12d, r13d, r14d, r15d
    xor \register, \register
    .endr
    mov rax, rbp                // a frame pointer is no secret, and a profiler may follow it
    sub rax, [rdx + CONTEXT_RSP]
    cmp rax, FRAME_POINTER_REACH
    cmovae rbp, rbx
    mov rdi, rsp
    call enter_handler
    .irp register, eax, ecx, r8d, r9d, r10d, r11d
    xor \register, \register
    .endr
    mov rdi, [rsp + HANDLER_SIGNAL]
    mov rsi, [rsp + HANDLER_INFO]
    lea rdx, [rsp + CONTEXT]
    call [rsp + HANDLER_FUNCTION]
    .globl handler_returns_here
    .hidden handler_returns_here
handler_returns_here:
    // Some coroutine libraries save a place in a handler, and later jump back into its frame. No call is made then.
    mov rax, [rip + thread@GOTTPOFF]
    mov rcx, fs:[rax + THREAD_PLACES]
    cmp rcx, [rsp + HANDLER_PLACES]
    jne 1f
    mov rdi, rsp
    call leave_handler
    zero_up_to_rsp

1:  lea rbx, [rsp + CONTEXT]
    mov r12, [rsp + HANDLER_RSP]
    mov r13, [rsp + HANDLER_TOP]
    mov r14, rsp                // the wipe goes from here to r13
    test r13, r13
    je 5f
    cmp r12, [rbx + CONTEXT_RSP]
    jne 5f                      // the handler has chosen a stack of which nothing is known
    cmp word ptr [rbx + CONTEXT_CS], USER_64_BIT
    jne 5f
    test dword ptr [rbx + CONTEXT_RFLAGS], TRAP_FLAG
    jne 5f
    cmp byte ptr [rsp + HANDLER_MUST_MOVE], 0
    .cfi_remember_state
    .cfi_undefined rip
    lea rsp, [rsp + HANDLER_BYTES - FRAME_MOVE]
    je 3f

    lea rsi, [rbx - 8]          // the kernel's frame may reach into the four words, so it moves down
    lea rdx, [r12 - RED_ZONE]
2:  movups xmm0, [rsi]
    movups [rsi - FRAME_MOVE], xmm0
    add rsi, 16
    cmp rsi, rdx
    jb 2b
    sub rbx, FRAME_MOVE
    mov rax, [rbx + CONTEXT_REGISTER_AREA]
    sub rdx, r14
    lea rcx, [rax - FRAME_MOVE]
    mov rsi, rax
    sub rsi, r14
    cmp rsi, rdx
    cmovb rax, rcx              // unless the handler has pointed it elsewhere
    mov [rbx + CONTEXT_REGISTER_AREA], rax

3:  lea rsp, [rbx - 8]
    sub r12, RESUME_DEPTH
    .set index, 0
    .irp field, CONTEXT_RAX, CONTEXT_RCX, CONTEXT_RDI, CONTEXT_RIP
    mov rax, [rbx + \field]
    mov [r12 + 8 * index], rax
    .set index, index + 1
    .endr
    sub r13, r14
    lea rax, [rip + resume_wiping]
    lea rcx, [rip + resume_wiping_backwards]
    btr qword ptr [rbx + CONTEXT_RFLAGS], 10 // DIRECTION_FLAG
    cmovc rax, rcx
    mov qword ptr [rbx + CONTEXT_RAX], 0
    mov [rbx + CONTEXT_RCX], r13
    mov [rbx + CONTEXT_RDI], r14
    mov [rbx + CONTEXT_RSP], r12
    mov [rbx + CONTEXT_RIP], rax
    ret

    .cfi_restore_state
5:  add rsp, HANDLER_BYTES
    .cfi_adjust_cfa_offset -HANDLER_BYTES
    jmp give_up_signal_frames
end_function run_handler

// None of these changes the arithmetic flags.
.macro resume name, set_direction
function \name
    .cfi_def_cfa_offset RESUME_DEPTH
    .cfi_offset rip, -RED_ZONE - 8
    rep stosb
    \set_direction
    .irp register, rax, rcx, rdi
    pop \register
    .cfi_adjust_cfa_offset -8
    mov qword ptr [rsp - 8], 0
    .endr
    ret RED_ZONE
end_function \name
.endm

resume resume_wiping
resume resume_wiping_backwards, std
