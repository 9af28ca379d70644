// Before a thread waits, its dead stack and its scratch registers are wiped. A call that cannot wait is let through.
#include "children/shell.h"
#include "children/starters.h"
#include "process/descriptors.h"
#include "process/mappings.h"
#include "process/signals.h"
#include "process/stacks.h"

#include <linux/futex.h>
#include <sys/socket.h>

// These came after the headers of glibc 2.28.
enum { SYS_IO_URING_ENTER = 426, SYS_EPOLL_PWAIT2 = 441, SYS_FUTEX_WAITV = 449, SYS_FUTEX_WAIT = 455 };

static long no_such_function(void) {
    errno = ENOSYS;
    return -1;
}

struct cleanup call_hook(struct call *call, hook *function);
struct cleanup call_hook(struct call *call, hook *function) {
    need_routes();
    call->target = routes.next[(uintptr_t)call->target];
    if (call->target)
        return function(call);
    call->target = no_such_function; // a weak reference found the export before it was withdrawn
    return NO_CLEANUP;
}

hook before_nothing;
struct cleanup before_nothing(struct call *call) {
    (void)call;
    return NO_CLEANUP;
}

struct cleanup before_wait(struct call *call) {
    const struct stack *fibre = current_fibre_around((uintptr_t)call);
    struct frame frame = caller_of(call);
    uintptr_t rest = fibre ? wipe_if_dead(&frame, fibre) : 0;
    if (!rest && stack_around((uintptr_t)call) == &thread.own) {
        frame = caller_of(call);
        rest = wipe_if_dead(&frame, &thread.own);
    }
    return (struct cleanup){rest, true};
}

struct cleanup before_system(struct call *call) {
    call->target = covering_system;
    return before_wait(call);
}

static struct cleanup wait_if(bool may_wait, struct call *call) {
    return may_wait ? before_wait(call) : NO_CLEANUP;
}

struct cleanup before_timed_wait(struct call *call) {
    return wait_if((int)call->arguments[3], call);
}

struct cleanup before_poll(struct call *call) {
    return wait_if((int)call->arguments[2], call);
}

struct cleanup before_transfer(struct call *call) {
    return wait_if(!(call->arguments[3] & MSG_DONTWAIT), call);
}

struct cleanup before_checked_receive(struct call *call) {
    return wait_if(!(call->arguments[4] & MSG_DONTWAIT), call);
}

struct cleanup before_message(struct call *call) {
    return wait_if(!(call->arguments[2] & MSG_DONTWAIT), call);
}

// The function would save the registers that hold no argument.
static struct cleanup before_scan(struct call *call, size_t format_at) {
    size_t count = format_at + 1;
    for (const char *letter = (const char *)call->arguments[format_at]; letter && *letter; letter++)
        count += *letter == '$' ? REGISTER_ARGUMENTS : *letter == '%';
    while (count < REGISTER_ARGUMENTS)
        ((volatile uintptr_t *)call->arguments)[count++] = 0;
    return before_wait(call);
}

struct cleanup before_scanf(struct call *call) {
    return before_scan(call, 0);
}

struct cleanup before_fscanf(struct call *call) {
    return before_scan(call, 1);
}

static bool may_wait(long number, const uintptr_t *arguments) {
    switch (number) {
    case SYS_futex: {
        int command = (int)arguments[1] & FUTEX_CMD_MASK;
        return command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET || command == FUTEX_WAIT_REQUEUE_PI;
    }
    case SYS_IO_URING_ENTER:
        return (int)arguments[2]; // the completions to wait for
    case SYS_FUTEX_WAITV:
    case SYS_FUTEX_WAIT:
    case SYS_epoll_wait:
    case SYS_epoll_pwait:
    case SYS_EPOLL_PWAIT2:
    case SYS_poll:
    case SYS_ppoll:
    case SYS_select:
    case SYS_pselect6:
    case SYS_accept:
    case SYS_accept4:
    case SYS_read:
    case SYS_readv:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_recvmmsg:
    case SYS_nanosleep:
    case SYS_clock_nanosleep:
    case SYS_pause:
    case SYS_rt_sigsuspend:
    case SYS_rt_sigtimedwait:
    case SYS_wait4:
    case SYS_waitid:
    case SYS_io_getevents:
        return true;
    default:
        return false;
    }
}

struct cleanup before_syscall(struct call *call) {
    long number = (long)call->arguments[0];
    const uintptr_t *arguments = call->arguments + 1;
    if (changes_mappings(number))
        call->target = mapping_syscall;
    else if (number == SYS_execve || number == SYS_execveat)
        call->target = executing_syscall;
    else if (number == SYS_rt_sigaction && arguments[1])
        give_up_signal_frames();
    note_descriptor_syscall(number, arguments);
    return wait_if(may_wait(number, arguments), call);
}
