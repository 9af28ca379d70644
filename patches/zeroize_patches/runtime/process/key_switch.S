// Runs a handler that has interrupted a call under --isolate.
//
// The kernel's frame holds the call's registers. It stays on the private stack, or is moved there from an alternate one.
// The handler runs with the key shut, on the stack that the call came from or on its alternate stack, and is given a
// context that holds little more than the instruction pointer.
#include "heap/assembly.h"
#include "process/offsets.h"

#define SIGNAL_CANCEL 32
#define SIGNAL_SET_ID 33
#define SIGNAL_SET_BYTES 8
#define CONTEXT_BYTES 1024      // the kernel's context ends with the mask, and the C library's is longer
#define INFO_BYTES 128
#define FXSAVE_AREA 512
#define VIEW_BYTES (CONTEXT_BYTES + INFO_BYTES + FXSAVE_AREA)
#define XSAVE_MAGIC 0x46505853
#define XSAVE_MAGIC_AT 464
#define XSAVE_BYTES_AT 468
#define ALIGNMENT 64

.macro open_keys
    xor ecx, ecx
    rdpkru
    or eax, [rip + watched_key_bits]
    xor eax, [rip + watched_key_bits]
    wrpkru
.endm

.macro set_handlers_rights
    mov eax, r14d
    xor ecx, ecx
    xor edx, edx
    wrpkru
.endm

// Gives in r9 the cell of the private stack that holds the address. It uses rax, rcx and r8, and no stack.
.macro find_stack address, otherwise
    mov ecx, KEYS
1:  sub ecx, 1
    jb \otherwise
    lea r8, [rip + watched_domains]
    mov r8, [r8 + rcx * 8]
    test r8, r8
    je 1b
    mov r9, \address
    shr r9, DOMAIN_GRANULE_BITS - DOMAIN_CELL_BITS
    and r9, (DOMAIN_CELL_COUNT - 1) << DOMAIN_CELL_BITS
    lea r9, [r8 + r9 + DOMAIN_CELLS]
    mov rax, \address
    sub rax, [r9 + DOMAIN_LOW]
    cmp rax, [r9 + DOMAIN_SIZE]
    jae 1b
    cmp byte ptr [r9 + DOMAIN_KIND], DOMAIN_STACK
    jne 1b
    mov r9, [r9 + DOMAIN_FIRST_CELL]
.endm

.macro copy source, from, target, to, bytes
    lea rsi, [\source + \from]
    lea rdi, [\target + \to]
    mov rcx, \bytes
    rep movsb
.endm

// As the handler in r11 starts. The kernel will load every register again.
// rbx is the kernel's context, r12 the handler's, r13 the signal, r14 the handler's rights, and r15 the handler.
function interrupt_isolated_call
    .cfi_undefined rip
    mov rbx, rdx
    mov r13d, edi
    mov r15, r11
    xor ecx, ecx
    rdpkru
    mov r14d, eax
    open_keys
    mov r12, [rbx + CONTEXT_RSP]
    find_stack r12, .Lordinary
    lea eax, [r13 - SIGNAL_CANCEL]
    cmp eax, SIGNAL_SET_ID - SIGNAL_CANCEL
    jbe .Ltrusted               // it may unwind the call
    mov rbp, r9
    mov r10, [rbx + CONTEXT_REGISTER_AREA]
    mov eax, FXSAVE_AREA
    cmp dword ptr [r10 + XSAVE_MAGIC_AT], XSAVE_MAGIC
    cmove eax, [r10 + XSAVE_BYTES_AT]
    add r10, rax                // the end of the kernel's frame
    find_stack rbx, .Lalternate
.Lcaller:
    mov r10, [r9 + DOMAIN_CALLER]
    sub r10, DOMAIN_OUTER_FRAME + RED_ZONE
    find_stack r10, .Lview
    jmp .Lcaller
.Lalternate:
    lea rdx, [r12 - RED_ZONE]
    sub rdx, r10
    and rdx, -ALIGNMENT         // how far the frame moves
    mov r8, rsp
    mov r9, r10
    sub r9, r8
    add rsp, rdx                // first, or another signal's frame would lie where the copy goes
    copy r8, 0, rsp, 0, r9
    add rbx, rdx
    add [rbx + CONTEXT_REGISTER_AREA], rdx
    mov rdi, r8
    mov rcx, r9
    xor eax, eax
    rep stosb
.Lview:                         // below r10
    lea r12, [r10 - VIEW_BYTES]
    and r12, -ALIGNMENT
    mov rsp, r12
    mov rdi, r12
    mov ecx, VIEW_BYTES
    xor eax, eax
    rep stosb
    copy rbx, CONTEXT_STACK, r12, CONTEXT_STACK, (CONTEXT_GENERAL - CONTEXT_STACK)
    copy rbx, CONTEXT_RIP, r12, CONTEXT_RIP, (CONTEXT_REGISTER_AREA - CONTEXT_RIP)
    copy rbx, CONTEXT_MASK, r12, CONTEXT_MASK, SIGNAL_SET_BYTES
    copy rbx, (CONTEXT_MASK + SIGNAL_SET_BYTES), r12, CONTEXT_BYTES, INFO_BYTES
    and qword ptr [r12 + CONTEXT_RFLAGS], TRAP_FLAG
    mov rax, [rbp + DOMAIN_CALLER]
    mov [r12 + CONTEXT_RSP], rax
    lea rax, [r12 + CONTEXT_BYTES + INFO_BYTES]
    mov [r12 + CONTEXT_REGISTER_AREA], rax
    set_handlers_rights
    mov edi, r13d
    lea rsi, [r12 + CONTEXT_BYTES]
    mov rdx, r12
    xor ebp, ebp
    xor eax, eax
    call r15
    open_keys
    copy r12, CONTEXT_MASK, rbx, CONTEXT_MASK, SIGNAL_SET_BYTES
    copy r12, CONTEXT_RIP, rbx, CONTEXT_RIP, 8
    mov rax, [r12 + CONTEXT_RFLAGS]
    and eax, TRAP_FLAG
    and qword ptr [rbx + CONTEXT_RFLAGS], ~TRAP_FLAG
    or [rbx + CONTEXT_RFLAGS], rax
    lea rsp, [rbx - 8]
    ret
.Lordinary:
    set_handlers_rights
    lea r12, [rip + run_handler]
    jmp .Lgo
.Ltrusted:
    mov r12, r15
.Lgo:
    mov edi, r13d
    lea rsi, [rbx + CONTEXT_MASK + SIGNAL_SET_BYTES]
    mov rdx, rbx
    mov r11, r15
    notrack jmp r12
end_function interrupt_isolated_call
