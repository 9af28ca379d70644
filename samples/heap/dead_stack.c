/* Leaves a secret in dead frames, and then waits, jumps, or takes a signal. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "scenario.h"

static void in_a_thread(void *(*function)(void *)) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, 0, function, 0) && !pthread_join(thread, 0));
}

static void *idle(void *unused) { return unused; }
static void *hold_briefly(void *mutex) {
    return pthread_mutex_lock(mutex), usleep(200000), pthread_mutex_unlock(mutex), mutex;
}

static void *write_briefly(void *lock) {
    return pthread_rwlock_wrlock(lock), usleep(200000), pthread_rwlock_unlock(lock), lock;
}

/* Whoever gets it may make it blocking. */
static void send_away(int file) {
    int ends[2];
    struct { struct cmsghdr header; int file; } rights = {{.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}, file};
    struct msghdr message = {.msg_iov = &(struct iovec){"", 1}, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends) && sendmsg(ends[0], &message, 0) == 1);
}

/* A descriptor that was nonblocking, and is no more since the program did what `second` says. */
static int blocking_again(int blocking) {
    int off = 0, on = 1, file = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (second == 0) ioctl(file, FIONBIO, &off);
    if (second == 1) fcntl(dup(file), F_SETFL, 0);
    if (second == 2) dup2(blocking, file);
    if (second == 3) close(file), CHECK(dup(blocking) == file);
    if (second == 4) fclose(fdopen(file, "r")), CHECK(dup(blocking) == file);
    if (second == 5) syscall(SYS_close, file), CHECK(dup(blocking) == file);
    if (second == 6) fcntl(file, F_SETFL, 0);
    if (second == 8) syscall(SYS_ioctl, file, FIONBIO, &off);
    if (second == 9) ioctl(file = blocking, FIONBIO, &on), fork() ? wait(0) : (ioctl(file, FIONBIO, &off), _exit(0), 0);
    if (second == 10) fork() ? wait(0) : (ioctl(file, FIONBIO, &off), _exit(0), 0);
    if (second == 11) send_away(file);
#if __GLIBC__ && __GLIBC_MINOR__ >= 34
    if (second == 7) closefrom(file), CHECK(dup(blocking) == file);
#endif
    return file;
}

static const char *way;
static unsigned long vectors[32];

/* None of these has to wait long. The function is not left, since a thread's end would wipe the stack too. */
static void *wait_once(void *unused) {
    int ends[2], polled = epoll_create1(0), number, word = 1;
    volatile size_t one = 1; /* a size that the compiler cannot see makes it call the checked form */
    char bytes[8];
    struct timespec soon = {0, 1000};
    struct pollfd readable[1] = {{.fd = -1}};
    struct epoll_event event;
    sigset_t set;
    sem_t semaphore;
    pthread_t thread;
    pthread_barrier_t barrier;
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends) && write(ends[1], "1\n", 2) == 2);
    FILE *file = fdopen(ends[0], "r");
    sigemptyset(&set), sigaddset(&set, SIGUSR1), pthread_sigmask(SIG_BLOCK, &set, 0), raise(SIGUSR1);
    sem_init(&semaphore, 0, 1), pthread_barrier_init(&barrier, 0, 1), pthread_mutex_lock(&mutex);
    pthread_create(&thread, 0, idle, 0);
    int changed = blocking_again(ends[0]);
    pthread_mutex_t held = PTHREAD_MUTEX_INITIALIZER;
    if (strstr(way, "mutex") && !pthread_create(&thread, 0, hold_briefly, &held))
        while (!pthread_mutex_trylock(&held)) pthread_mutex_unlock(&held), sched_yield();
    pthread_rwlock_t written = PTHREAD_RWLOCK_INITIALIZER, being_read = PTHREAD_RWLOCK_INITIALIZER;
    pthread_rwlock_rdlock(&being_read);
    if (strstr(way, "er_lock") && !pthread_create(&thread, 0, write_briefly, &written))
        while (!pthread_rwlock_tryrdlock(&written)) pthread_rwlock_unlock(&written), sched_yield();
#define WAY(name, call)                                                                                                \
    if (!strcmp(way, name)) {                                                                                          \
        leave_secret(2000), leave_secret(60000), leave_secret(120000), secret_to_registers();                          \
        long is_right = (call);                                                                                        \
        __asm__ volatile(".irp n, 8, 9, 10, 11, 12, 13, 14, 15\n movups %%xmm\\n, 16 * \\n(%0)\n .endr" ::"r"(vectors) \
                         : "memory");                                                                                  \
        CHECK(is_right), finish();                                                                                     \
    }
    WAY("epoll_wait", !epoll_wait(polled, &event, 1, 1))
    WAY("epoll_pwait", !epoll_pwait(polled, &event, 1, 1, &set))
    WAY("poll", !poll(readable, one, 1))
    WAY("ppoll", !ppoll(readable, one, &soon, &set))
    WAY("select", !select(0, 0, 0, 0, &(struct timeval){0, 1}))
    WAY("pselect", !pselect(0, 0, 0, 0, &soon, &set))
    WAY("accept", accept(ends[0], 0, 0) < 0 && errno == EINVAL)
    WAY("read", read(ends[0], bytes, one) == 1)
    WAY("readv", readv(ends[0], &(struct iovec){bytes, 2}, 1) == 2)
    WAY("recv", recv(ends[0], bytes, one, 0) == 1)
    WAY("recvfrom", recvfrom(ends[0], bytes, one, 0, 0, 0) == 1)
    WAY("sleep", !sleep(0))
    WAY("nanosleep", !nanosleep(&soon, 0))
    WAY("sigwait", !sigwait(&set, &number) && number == SIGUSR1)
    WAY("waitpid", waitpid(-1, 0, 0) < 0 && errno == ECHILD)
    WAY("sem_wait", !sem_wait(&semaphore))
    WAY("barrier", pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD)
    WAY("condition", pthread_cond_timedwait(&condition, &mutex, &soon) == ETIMEDOUT)
    WAY("join", !pthread_join(thread, 0))
    WAY("futex", syscall(SYS_futex, &word, 0, 0, 0, 0, 0) < 0 && errno == EAGAIN)
    WAY("mutex", !pthread_mutex_lock(&held))
    WAY("timed_mutex", pthread_mutex_timedlock(&held, &soon) == ETIMEDOUT)
    WAY("reader_lock", !pthread_rwlock_rdlock(&written))
    WAY("writer_lock", !pthread_rwlock_wrlock(&written))
    WAY("lock_being_read", pthread_rwlock_timedwrlock(&being_read, &soon) == ETIMEDOUT)
    WAY("file_lock", fcntl(-1, F_SETLKW, 0) < 0 && errno == EBADF)
    WAY("write", write(ends[1], "1", 1) == 1)
    WAY("send", send(ends[1], "1", 1, 0) == 1)
    WAY("changed_read", read(changed, bytes, 0) <= 0)
    WAY("changed_write", write(changed, bytes, 0) <= 0)
    WAY("fgets", fgets(bytes, 4 * one, file) && bytes[0] == '1')
    WAY("getc", getc(file) == '1')
    WAY("fscanf", fscanf(file, "%d", &number) == 1 && number == 1)
#ifdef __GLIBC__
    WAY("clockwait", pthread_cond_clockwait(&condition, &mutex, CLOCK_MONOTONIC, &soon) == ETIMEDOUT)
#endif
    exit(2);
}

static void waits(void) {
    way = getenv("WAY");
    first ? in_a_thread(wait_once) : (void)wait_once(0);
}

/* The wait is reached through a library that was opened later. */
static int wait_briefly(void) { return leave_secret(3000), usleep(1); }
static void through_plugin(void) {
    int (*call_back)(int (*)(void)) = dlsym(dlopen(getenv("PLUGIN"), RTLD_NOW), "call_back");
    CHECK(call_back(wait_briefly) == 1);
}

/* The wipe looks further down than the program may go. */
INTERNAL int descend(int levels) {
    volatile char filler[4000];
    return filler[0] = 0, (levels ? descend(levels - 1) : wait_briefly()) + filler[0];
}
static void near_the_limit(void) { CHECK(!setrlimit(RLIMIT_STACK, &(struct rlimit){1 << 20, 1 << 20}) && !descend(240)); }

static void *guarded(void *unused) {
    char *guard = (char *)((long)__builtin_frame_address(0) - 40000 & -4096);
    leave_secret(20000), descend(12), mprotect(guard, 4096, PROT_NONE), wait_briefly();
    mprotect(guard, 4096, PROT_READ | PROT_WRITE), finish();
    return unused;
}
static void guard_in_stack(void) { first ? in_a_thread(guarded) : (void)guarded(0); }

static void naps(void) { leave_secret(60000), wait_briefly(), finish(); }

static sigjmp_buf place;
INTERNAL void fail(int levels) {
    unsigned long key[8], hole[levels == 1 ? 20000 : 1];
    secret_to_memory(key, 8);
    __asm__ volatile("" ::"r"(hole) : "memory");
    if (levels) fail(levels - 1);
    leave_secret(5000), siglongjmp(place, 7);
}

static void jump(void) {
    sigset_t set;
    volatile long kept = 42;
    int result = sigsetjmp(place, 1);
    if (!result) sigfillset(&set), sigprocmask(SIG_BLOCK, &set, 0), fail(3);
    sigprocmask(SIG_BLOCK, 0, &set);
    CHECK(result == 7 && kept == 42 && !sigismember(&set, SIGINT)), finish();
}

static char signal_stack[1 << 16];
static void handle(int number, void (*handler)(int), int is_alternate) {
    CHECK(!sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, 0));
    CHECK(!sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = is_alternate ? SA_ONSTACK : 0}, 0));
}

/* The secret is in a vector register, and in those that a handler saves. */
INTERNAL void take_signal(int direction) {
    long process = getpid(), thread = syscall(SYS_gettid), number = SYS_tgkill, flags;
    __asm__ volatile("movabs %[secret], %%r12; mov %%r12, %%r13; mov %%r12, %%r14; mov %%r12, %%r15\n"
                     "movq %%r12, %%xmm9; punpcklqdq %%xmm9, %%xmm9; test %[direction], %[direction]; jz 1f; std\n"
                     "1: syscall; sub $128, %%rsp; pushf; pop %[flags]; add $128, %%rsp; cld; pxor %%xmm9, %%xmm9"
                     : "+a"(number), [flags] "=r"(flags)
                     : "D"(process), "S"(thread), "d"(SIGUSR1), [secret] "i"(SECRET), [direction] "r"(direction)
                     : "rcx", "r11", "r12", "r13", "r14", "r15", "xmm9", "memory");
    CHECK(!number && (flags >> 10 & 1) == direction);
}

static void spills(int number) {
    char line[4096];
    snprintf(line, sizeof line, "%d", number);
}
static void has_own_secret(int number) { leave_secret(9000); }
static void jumps_out(int number) { leave_secret(9000), siglongjmp(place, 1); }

static void interrupted(void) { take_signal(0), take_signal(1), finish(); }
static void signal_spills(void) { handle(SIGUSR1, spills, second), interrupted(); }
static void signal_with_secret(void) { handle(SIGUSR1, has_own_secret, second), interrupted(); }
static void signal_jumps_out(void) {
    handle(SIGUSR1, jumps_out, second);
    if (!sigsetjmp(place, 1)) take_signal(0), exit(2);
    finish();
}

static void (*scene)(void);
static void *play(void *unused) { return scene(), unused; }
static char fibre_stack[1 << 19] __attribute__((aligned(16)));

/* `first` says where: in the first thread, in another, on a fibre from makecontext, on a stack that nothing knows, or
 * on a fibre inside the thread's stack. */
static void somewhere(void (*function)(void)) {
    scene = function;
    if (first == 0) function();
    if (first == 1) in_a_thread(play);
#ifdef __GLIBC__
    static ucontext_t fibre, home;
    char inside[sizeof fibre_stack];
    getcontext(&fibre), fibre.uc_stack = (stack_t){first == 4 ? inside : fibre_stack, 0, sizeof fibre_stack};
    makecontext(&fibre, function, 0);
    if (first == 2 || first == 4) swapcontext(&home, &fibre);
#endif
    __asm__ volatile("mov %0, %%rsp; call *%1" ::"r"(fibre_stack + sizeof fibre_stack), "r"(function) : "memory");
}

/* The flag that lets a hardened library do without its tripwire. */
static unsigned promise(void) { return *(volatile unsigned *)dlsym(RTLD_DEFAULT, "zeroize_rewrite_wipes_signal_frames"); }
static void nothing(int number) {}
static void *sleeper(void *unused) { return pause(), unused; }
static void flag(void) {
    pthread_t thread;
    long raw[4] = {(long)nothing};
    signal(SIGUSR1, nothing), raise(SIGUSR1), handle(SIGUSR1, nothing, 1), raise(SIGUSR1);
    CHECK(!pthread_create(&thread, 0, sleeper, 0) && !setuid(getuid()) && promise());
    if (first == 0) syscall(SYS_rt_sigaction, SIGUSR2, raw, 0, 8);
    for (long n = 0; first == 1 && n < 300; n++) signal(SIGUSR2, (void (*)(int))((char *)nothing + n));
    if (first == 2) pthread_cancel(thread);
    if (first == 3) __asm__ volatile("xchg %0, %%rsp; int3; xchg %0, %%rsp" ::"b"((handle(SIGTRAP, nothing, 1), fibre_stack + 64)));
    CHECK(!promise()), raise(SIGUSR1), CHECK(!promise());
}

int main(int count, char **words) {
    read_arguments(count, words);
    WHEN(waits) WHEN(through_plugin) WHEN(near_the_limit) WHEN(guard_in_stack) WHEN(flag)
#define SOMEWHERE(name) if (!strcmp(words[1], #name)) somewhere(name);
    SOMEWHERE(naps) SOMEWHERE(jump) SOMEWHERE(signal_spills) SOMEWHERE(signal_with_secret) SOMEWHERE(signal_jumps_out)
    return 2;
}
