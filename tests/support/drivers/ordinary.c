/* Ordinary programs, which must print the same whether or not the library's calls are isolated. */
#define _GNU_SOURCE
#include "ordinary.h"

#include <alloca.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "residue.h"

enum { PAGE = 4096, NOBODY = 65534 };

static long status_kib(const char *field) {
    char line[256];
    long value = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (!strncmp(line, field, strlen(field))) value = atol(line + strlen(field));
    return fclose(status), value;
}

static long blocked(void) {
    sigset_t set;
    long count = 0;
    pthread_sigmask(SIG_BLOCK, NULL, &set);
    for (int number = 1; number <= SIGRTMAX; number++) count += sigismember(&set, number) == 1;
    return count;
}

static long on_own_stack(void) {
    pthread_attr_t attributes;
    void *low;
    size_t size;
    pthread_getattr_np(pthread_self(), &attributes), pthread_attr_getstack(&attributes, &low, &size);
    return (size_t)((char *)__builtin_frame_address(0) - (char *)low) < size;
}

long in_the_program(long a) { return 100 * a + 10 * on_own_stack() + blocked(); }

SCENARIO(callbacks_find_the_thread_as_it_was) {
    SHOW("%ld", calls(on_own_stack));
    SHOW("%ld", calls(blocked));
    SHOW("%ld", calls_in_a_loop(on_own_stack, 5));
    SHOW("%ld %ld", calls_if_given(on_own_stack, 5), calls_if_given(NULL, 5));
    SHOW("%ld", calls_the_program(7));
}

static long nine(long a, long b, long c, long d, long e, long f, long g, long h, long i) {
    return on_own_stack() + 10 * (a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h + 9 * i);
}

static long whole(struct wide value) {
    long sum = 0;
    for (int n = 0; n < 40; n++) sum += n * value.words[n];
    return on_own_stack() + 10 * sum;
}

static double doubles(int count, ...) {
    va_list arguments;
    double sum = 0;
    va_start(arguments, count);
    while (count--) sum = 2 * sum + va_arg(arguments, double);
    va_end(arguments);
    return on_own_stack() + 10 * sum;
}

static char *lent;
static void fill(char *buffer, int size) { memset(buffer, 21, size); }
static long read_lent(void) { return work(1) + strlen(lent); }

SCENARIO(callbacks_get_their_arguments) {
    SHOW("%ld", calls_with_nine(nine));
    SHOW("%ld", calls_with_struct(whole));
    SHOW("%ld", calls_with_doubles(doubles));
    SHOW("%ld", lends_a_buffer(fill));
    SHOW("%ld", lends_through(&lent, read_lent));
}

SCENARIO(locked_memory) {
    /* The usual limit of a user, which a private stack of 8 MiB does not fit into. */
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){7 << 20, 7 << 20});
    if (!getuid()) SHOW("%d", setuid(NOBODY));
    SHOW("%d", mlockall(MCL_FUTURE));
    SHOW("%ld %ld", work(1), calls(on_own_stack));
}

SCENARIO(all_memory_locked) {
    long locked = mlockall(MCL_CURRENT | MCL_FUTURE), before = status_kib("VmRSS:");
    SHOW("%ld %ld", locked, calls(blocked));
    SHOW("%d", status_kib("VmRSS:") - before < 1024);
}

SCENARIO(lock_in_a_child) {
    work(1);
    report_figure("parent", status_kib("VmLck:"));
    fflush(NULL);
    if (!fork()) work(2), report_figure("child", status_kib("VmLck:")), _exit(0);
    wait(NULL);
}

SCENARIO(second_libc) {
    pthread_key_t key;
    pthread_key_create(&key, NULL), pthread_setspecific(key, &key);
    long (*other)(long) = dlsym(dlmopen(LM_ID_NEWLM, "libordinary.so", RTLD_NOW), "work");
    SHOW("%ld", other(1));
    SHOW("%d", pthread_getspecific(key) == &key);
}

static int ends[2];
static void *wait_in_the_library(void *unused) { return (void *)waits_for(ends[0]); }
static void ignore(int number) {}

SCENARIO(signals_of_glibc) {
    pthread_t thread;
    void *result;
    alarm(20);
    SHOW("%d %ld", pipe(ends), start_worker());
    pthread_create(&thread, NULL, wait_in_the_library, NULL);
    usleep(50000);
    SHOW("%d", setgid(getgid()));
    pthread_cancel(thread), pthread_join(thread, &result);
    SHOW("%d", result == PTHREAD_CANCELED);
}

static pthread_t rival;
static void *want_the_lock(void *unused) { return (void *)calls_under_a_lock(blocked); }

/* As a collector that stops the world does, this needs every thread to take a signal. */
static long signal_all_threads(void) {
    pthread_create(&rival, NULL, want_the_lock, NULL), usleep(50000);
    return setgid(getgid());
}

SCENARIO(a_thread_that_waits_for_a_lock_takes_signals) {
    alarm(20);
    SHOW("%ld", calls_under_a_lock(signal_all_threads));
    SHOW("%d", pthread_join(rival, NULL));
}

SCENARIO(a_wait_is_interrupted) {
    SHOW("%d", pipe(ends));
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);
    SHOW("%ld", waits_for(ends[0]));
    SHOW("%d", errno == EINTR);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

static long block_one(void) { return blocks(SIGUSR2); }

SCENARIO(a_changed_mask_lasts) {
    blocks(SIGUSR1), calls(block_one);
    SHOW("%ld", blocked());
}

static jmp_buf landing;
static long jump(void) { longjmp(landing, 1); }
static long fail(void) { return fails(), 0; }

__attribute__((noinline)) static void abandon_call(int n) {
    __asm__ volatile("" : : "r"(alloca(n * 7919 % 3000 * 16)) : "memory");
    if (!setjmp(landing)) calls(jump);
}

SCENARIO(longjmps) {
    calls(blocked);
    long mapped = mapped_kib();
    for (int n = 0; n < 3000; n++) abandon_call(n);
    report_figure("growth_kib", mapped_kib() - mapped);
    if (!setjmp(landing)) jumps_to(landing);
    SHOW("%ld", blocked());
    SHOW("%ld", guards(fail));
    SHOW("%ld %ld", blocked(), work(1));
}

static void at_the_top(void) {
    /* With nothing readable above the arguments, as on a stack that a run-time lays out itself. */
    long result;
    __asm__ volatile("mov %%rsp, %%rbx; lea -16(%1), %%rsp; movq $7, (%%rsp); movq $8, 8(%%rsp);"
                     "mov $7, %%edi; mov $1, %%esi; mov $2, %%edx; mov $3, %%ecx; mov $4, %%r8d; mov $5, %%r9d;"
                     "xor %%eax, %%eax; call sums@PLT; mov %%rbx, %%rsp"
                     : "=&a"(result)
                     : "r"(lent)
                     : "rbx", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "memory");
    SHOW("%ld", result);
}

SCENARIO(variadic) {
    SHOW("%ld", sums(12, 1L, 2L, 3L, 4L, 5L, 6L, 7L, 8L, 9L, 10L, 11L, 12L));
    char *stack = mmap(NULL, 17 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(lent = stack + 16 * PAGE, PAGE, PROT_NONE);
    at_the_top();
}
