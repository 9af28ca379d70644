#include "process/descriptors.h"

#include "process/hooks.h"
#include "process/offsets.h"

#include <sys/ioctl.h>
#include <sys/socket.h>

enum { SYS_CLONE3 = 435, SYS_CLOSE_RANGE = 436 }; // these came after the headers of glibc 2.28
enum kind { UNKNOWN, BLOCKING, NONBLOCKING };
_Static_assert(NONBLOCKING == NONBLOCKING_SOCKET, "");

HIDDEN uint8_t descriptors[MOST_DESCRIPTORS]; // the kind of each
// `app`'s copies read it too, to spare their own wipe before a call that cannot wait.
EXPORTED extern __typeof__(descriptors) zeroize_rewrite_descriptors __attribute__((alias("descriptors")));
static uint32_t known_below;

static enum kind kind_of(uint32_t descriptor) {
    return descriptor < MOST_DESCRIPTORS ? __atomic_load_n(&descriptors[descriptor], __ATOMIC_RELAXED) : UNKNOWN;
}

// Never raises it, and writes nothing where nothing is known.
static void lower(uint32_t descriptor, enum kind most) {
    if (kind_of(descriptor) > most)
        __atomic_store_n(&descriptors[descriptor], (uint8_t)most, __ATOMIC_RELAXED);
}

static void lower_all(enum kind most) {
    for (uint32_t descriptor = __atomic_load_n(&known_below, __ATOMIC_RELAXED); descriptor--;)
        lower(descriptor, most);
}

// The standard streams are left out, as the C library replaces them by itself.
static int note_socket(int descriptor, bool is_nonblocking) {
    if (descriptor <= STDERR_FILENO || descriptor >= MOST_DESCRIPTORS)
        return descriptor;
    uint32_t above = (uint32_t)descriptor + 1, known = __atomic_load_n(&known_below, __ATOMIC_RELAXED);
    while (known < above)
        __atomic_compare_exchange_n(&known_below, &known, above, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    __atomic_store_n(&descriptors[descriptor], is_nonblocking ? NONBLOCKING : BLOCKING, __ATOMIC_RELAXED);
    return descriptor;
}

// The flag belongs to the open file, and an unknown descriptor may be a duplicate of any socket.
static void note_flag(int descriptor, bool is_nonblocking) {
    if (kind_of((uint32_t)descriptor) != UNKNOWN)
        note_socket(descriptor, is_nonblocking);
    else if (!is_nonblocking)
        lower_all(BLOCKING);
}

struct cleanup before_close(struct call *call) {
    lower((uint32_t)call->arguments[0], UNKNOWN);
    return NO_CLEANUP;
}

struct cleanup before_dup2(struct call *call) {
    lower((uint32_t)call->arguments[1], UNKNOWN);
    return NO_CLEANUP;
}

struct cleanup before_close_range(struct call *call) {
    (void)call;
    lower_all(UNKNOWN);
    return NO_CLEANUP;
}

void share_descriptors(void) {
    lower_all(UNKNOWN);
}

struct cleanup before_fork(struct call *call) {
    return before_close_range(call);
}

// The message is read only once the kernel has taken it.
static ssize_t noting_sendmsg(int descriptor, const struct msghdr *message, int flags) {
    ssize_t result = NEXT(sendmsg)(descriptor, message, flags);
    const char *control = result < 0 ? NULL : message->msg_control;
    for (size_t at = 0; control && at + sizeof(struct cmsghdr) <= (uint32_t)message->msg_controllen;) {
        const struct cmsghdr *header = (const struct cmsghdr *)(control + at);
        if (header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS)
            lower_all(UNKNOWN);
        at += (uint32_t)header->cmsg_len < sizeof *header ? sizeof *header : CMSG_ALIGN((uint32_t)header->cmsg_len);
    }
    return result;
}

struct cleanup before_sendmsg(struct call *call) {
    call->target = noting_sendmsg;
    return kind_of((uint32_t)call->arguments[0]) == NONBLOCKING ? NO_CLEANUP : before_message(call);
}

void note_descriptor_syscall(long number, const uintptr_t *arguments) {
    if (number == SYS_close)
        lower((uint32_t)arguments[0], UNKNOWN);
    else if (number == SYS_dup2 || number == SYS_dup3)
        lower((uint32_t)arguments[1], UNKNOWN);
    else if (number == SYS_CLOSE_RANGE || number == SYS_fork || number == SYS_clone || number == SYS_CLONE3 ||
             number == SYS_sendmsg)
        lower_all(UNKNOWN);
    else if ((number == SYS_fcntl && (int)arguments[1] == F_SETFL) ||
             (number == SYS_ioctl && (uint32_t)arguments[1] == FIONBIO))
        note_flag((int)arguments[0], false);
}

static int noting_socket(int domain, int type, int protocol) {
    return note_socket(NEXT(socket)(domain, type, protocol), type & SOCK_NONBLOCK);
}

struct cleanup before_socket(struct call *call) {
    call->target = noting_socket;
    return NO_CLEANUP;
}

static int noting_accept(int listener, struct sockaddr *address, socklen_t *size) {
    return note_socket(NEXT(accept)(listener, address, size), false);
}

static int noting_accept4(int listener, struct sockaddr *address, socklen_t *size, int flags) {
    return note_socket(NEXT(accept4)(listener, address, size, flags), flags & SOCK_NONBLOCK);
}

static struct cleanup before_accepting(struct call *call, void *target) {
    call->target = target;
    return kind_of((uint32_t)call->arguments[0]) == NONBLOCKING ? NO_CLEANUP : before_wait(call);
}

struct cleanup before_accept(struct call *call) {
    return before_accepting(call, noting_accept);
}

struct cleanup before_accept4(struct call *call) {
    return before_accepting(call, noting_accept4);
}

// fcntl64 differs from it only in its locks.
static int noting_fcntl(int descriptor, int command, long flags) {
    int result = NEXT(fcntl)(descriptor, command, flags);
    if (!result)
        note_flag(descriptor, flags & O_NONBLOCK);
    return result;
}

struct cleanup before_fcntl(struct call *call) {
    int command = (int)call->arguments[1];
    if (command == F_SETFL)
        call->target = noting_fcntl;
    return command == F_SETLKW || command == F_OFD_SETLKW ? before_wait(call) : NO_CLEANUP;
}

// The pointer is read only once the kernel has taken it.
static int noting_ioctl(int descriptor, unsigned long request, const int *is_on) {
    int result = NEXT(ioctl)(descriptor, request, is_on);
    if (!result)
        note_flag(descriptor, *is_on);
    return result;
}

struct cleanup before_ioctl(struct call *call) {
    if ((uint32_t)call->arguments[1] == FIONBIO)
        call->target = noting_ioctl;
    return NO_CLEANUP;
}
