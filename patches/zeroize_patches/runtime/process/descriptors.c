#include "process/descriptors.h"

#include "process/offsets.h"

#include <sys/ioctl.h>
#include <sys/socket.h>

enum { SYS_CLOSE_RANGE = 436 }; // came after the headers of glibc 2.28

HIDDEN uint64_t nonblocking[MOST_DESCRIPTORS / 64];
static uint32_t words_used;

bool is_nonblocking(uintptr_t descriptor) {
    uint32_t n = (uint32_t)descriptor;
    return n < MOST_DESCRIPTORS && __atomic_load_n(&nonblocking[n / 64], __ATOMIC_RELAXED) >> n % 64 & 1;
}

// The standard streams are left out. Other processes share them, and the C library replaces them by itself.
static int remember(int descriptor) {
    if (descriptor <= STDERR_FILENO || descriptor >= MOST_DESCRIPTORS)
        return descriptor;
    uint32_t word = (uint32_t)descriptor / 64, used = __atomic_load_n(&words_used, __ATOMIC_RELAXED);
    while (used <= word)
        __atomic_compare_exchange_n(&words_used, &used, word + 1, false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED);
    __atomic_fetch_or(&nonblocking[word], 1UL << descriptor % 64, __ATOMIC_SEQ_CST);
    return descriptor;
}

static struct cleanup forget(uintptr_t descriptor) {
    uint32_t n = (uint32_t)descriptor;
    if (is_nonblocking(n))
        __atomic_fetch_and(&nonblocking[n / 64], ~(1UL << n % 64), __ATOMIC_SEQ_CST);
    return NO_CLEANUP;
}

static struct cleanup forget_all(void) {
    for (uint32_t word = __atomic_load_n(&words_used, __ATOMIC_SEQ_CST); word--;)
        __atomic_store_n(&nonblocking[word], 0, __ATOMIC_RELAXED);
    return NO_CLEANUP;
}

struct cleanup before_close(struct call *call) {
    return forget(call->arguments[0]);
}

struct cleanup before_dup2(struct call *call) {
    return forget(call->arguments[1]);
}

struct cleanup before_close_range(struct call *call) {
    (void)call;
    return forget_all();
}

void note_descriptor_syscall(long number) {
    if (number == SYS_close || number == SYS_CLOSE_RANGE || number == SYS_dup2 || number == SYS_dup3 ||
        number == SYS_fcntl || number == SYS_ioctl)
        forget_all();
}

static int nonblocking_socket(int domain, int type, int protocol) {
    return remember(NEXT(socket)(domain, type, protocol));
}

struct cleanup before_socket(struct call *call) {
    if (call->arguments[1] & SOCK_NONBLOCK)
        call->target = nonblocking_socket;
    return NO_CLEANUP;
}

static int nonblocking_accept(int listener, struct sockaddr *address, socklen_t *size, int flags) {
    return remember(NEXT(accept4)(listener, address, size, flags));
}

struct cleanup before_accept4(struct call *call) {
    if (call->arguments[3] & SOCK_NONBLOCK)
        call->target = nonblocking_accept;
    return before_read(call);
}

static int nonblocking_fcntl(int descriptor, int command, long flags) {
    int result = NEXT(fcntl)(descriptor, command, flags);
    if (!result)
        remember(descriptor);
    return result;
}

// The flag belongs to the open file, which any other descriptor may share.
struct cleanup before_fcntl(struct call *call) {
    int command = (int)call->arguments[1];
    if (command == F_SETLKW || command == F_OFD_SETLKW)
        return before_wait(call);
    if (command == F_SETFL && !(call->arguments[2] & O_NONBLOCK))
        return forget_all();
    if (command == F_SETFL)
        call->target = nonblocking_fcntl;
    return NO_CLEANUP;
}

// The pointer is read only once the kernel has taken it.
static int switching_ioctl(int descriptor, unsigned long request, const int *is_on) {
    int result = NEXT(ioctl)(descriptor, request, is_on);
    if (!result && *is_on)
        remember(descriptor);
    else if (!result)
        forget_all();
    return result;
}

struct cleanup before_ioctl(struct call *call) {
    if ((uint32_t)call->arguments[1] == FIONBIO)
        call->target = switching_ioctl;
    return NO_CLEANUP;
}
