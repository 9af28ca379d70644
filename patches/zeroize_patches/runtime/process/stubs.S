// The exports that run a hook and then jump to the real function.
#include "process/assembly.h"
#include "process/exports.h"
#include "process/offsets.h"

#define READ_POSITION 8 // in a FILE, of glibc and of musl
#define READ_END 16
#define HAS_WRITER 0x40000002 // in the first word of a read-write lock: a bit of musl's, and one of glibc's

    .text
    .set route, 0

.macro export name
    .globl \name
    .type \name, @function
    .p2align 4
\name:
    endbr64
.endm

// A register that holds no argument may hold a secret, and would be saved, and would stay while the thread waits.
.macro go_to_hook count, hook
    .set index, 0
    .irp register, edi, esi, edx, ecx, r8d, r9d
    .if index >= \count
    xor \register, \register
    .endif
    .set index, index + 1
    .endr
    lea rax, [rip + \hook]
    mov r11d, offset route
    jmp run_hook
    .set route, route + 1
.endm

// Falls through until the routes are known.
.macro go_to_real
    mov r11, [rip + routes + ROUTES_NEXT + 8 * route]
    test r11, r11
    je 1f
    jmp r11
1:
.endm

.macro hooked name, count, hook
    export \name
    go_to_hook \count, \hook
    .size \name, . - \name
.endm

.macro transfers name, count, hook
    export \name
    cmp edi, MOST_DESCRIPTORS
    jae 2f
    mov eax, edi
    lea r10, [rip + descriptors]
    cmp byte ptr [r10 + rax], NONBLOCKING_SOCKET
    jne 2f
    go_to_real
2:  go_to_hook \count, \hook
    .size \name, . - \name
.endm

.macro locks name, count, kind
    export \name
    .ifc \kind, mutex
    cmp qword ptr [rdi], 0      // as in a free one of glibc or musl, unless it is of an unusual kind
    jne 2f
    go_to_real
2:  go_to_hook \count, before_lock
    .else
    .ifc \kind, to_read
    test dword ptr [rdi], HAS_WRITER
    jne 2f
    .else
    mov eax, [rdi]
    cmp eax, [rip + routes + ROUTES_FREE_RWLOCK]
    ja 2f
    .endif
    go_to_real
2:  go_to_hook \count, before_wait
    .endif
    .size \name, . - \name
.endm

.macro stream_read name, count, stream
    export \name
    .ifc \stream, stdin
    mov rax, [rip + stdin@GOTPCREL]
    mov rax, [rax]
    .else
    mov rax, \stream
    .endif
    mov r10, [rax + READ_POSITION]
    cmp r10, [rax + READ_END]
    jae 2f
    go_to_real
2:  go_to_hook \count, before_wait
    .size \name, . - \name
.endm

.macro saves_place name, count
    export \name
    mov rax, [rip + thread@GOTTPOFF]
    lea r10, [rsp + 8]
    mov fs:[rax + THREAD_PLACE_RSP], r10
    mov r10, [rsp]
    mov fs:[rax + THREAD_PLACE_RIP], r10
    inc qword ptr fs:[rax + THREAD_PLACES]
    go_to_real
    go_to_hook \count, before_nothing
    .size \name, . - \name
.endm

#define AS_HOOKED(name, count, hook) hooked name, count, hook;
#define AS_VERSIONED(name, count, hook) hooked versioned_##name, count, hook;
#define AS_TRANSFER(name, count, hook) transfers name, count, hook;
#define AS_LOCK(name, count, kind) locks name, count, kind;
#define AS_STREAM_READ(name, count, stream) stream_read name, count, stream;
#define AS_SAVE(name, count) saves_place name, count;
    .cfi_startproc
    WAITS(AS_HOOKED)
    CHANGES(AS_HOOKED)
    OLD_WAITS(AS_VERSIONED)
    VERSIONED(AS_VERSIONED)
    TRANSFERS(AS_TRANSFER)
    LOCKS(AS_LOCK)
    STREAM_READS(AS_STREAM_READ)
    SAVES(AS_SAVE)
    .cfi_endproc

// A reference with no version gets the old condition variables, as it does from glibc.
.symver versioned_old_pthread_cond_wait, pthread_cond_wait@GLIBC_2.2.5
.symver versioned_old_pthread_cond_timedwait, pthread_cond_timedwait@GLIBC_2.2.5
.symver versioned_pthread_cond_wait, pthread_cond_wait@@GLIBC_2.3.2
.symver versioned_pthread_cond_timedwait, pthread_cond_timedwait@@GLIBC_2.3.2
// None of these is a default, so that a weak reference does not find it where the C library lacks the function.
.symver versioned_pthread_cond_clockwait, pthread_cond_clockwait@GLIBC_2.30
.symver versioned_sem_clockwait, sem_clockwait@GLIBC_2.30
.symver versioned_pthread_clockjoin_np, pthread_clockjoin_np@GLIBC_2.31
.symver versioned_epoll_pwait2, epoll_pwait2@GLIBC_2.35
.symver versioned_pthread_mutex_clocklock, pthread_mutex_clocklock@GLIBC_2.30
.symver versioned_close_range, close_range@GLIBC_2.34
.symver versioned_closefrom, closefrom@GLIBC_2.34
.irp name, pthread_cond_clockwait, sem_clockwait, pthread_clockjoin_np, pthread_mutex_clocklock
    .globl versioned_again_\name
    .set versioned_again_\name, versioned_\name
    .symver versioned_again_\name, \name@GLIBC_2.34
.endr

// The hook is in rax and the route in r11. The pushes make a `struct call`.
function run_hook
    .irp register, rbp, rbx, r12, r13, r14, r15
    save \register
    xor \register, \register    // so that the C has nothing of the program's to spill
    .endr
    .irp register, r11, r9, r8, rcx, rdx, rsi, rdi
    save \register
    .endr
    mov rdi, rsp
    mov rsi, rax
    call call_hook
    mov ebx, edx
    zero_up_to_rsp
    test bl, bl
    je 2f
    call clear_vector_registers
2:  .irp register, rdi, rsi, rdx, rcx, r8, r9, r11, r15, r14, r13, r12, rbx, rbp
    restore \register
    mov qword ptr [rsp - 8], 0  // the real function may not have saved it
    .endr
    xor eax, eax                // none of the functions takes an argument in a vector register
    xor r10d, r10d
    jmp r11
end_function run_hook
