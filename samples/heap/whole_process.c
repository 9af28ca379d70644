/* `whole_process SCENARIO [N...]` leaves a secret somewhere, prints what it saw, and waits to be searched. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <threads.h>
#include <ucontext.h>
#include <unistd.h>

#include "secret.h"

#define CHECK(fact) ((fact) ? (void)0 : (printf("line %d: %s\n", __LINE__, #fact), exit(1)))
void free_sized(void *, size_t) __attribute__((weak));
void sdallocx(void *, size_t, int) __attribute__((weak));

static size_t first, second;

static void *filled(size_t size) {
    for (int n = 0; n < 8; n++) CHECK(malloc(size)); /* musl maps its first few blocks of a size singly */
    unsigned long *block = malloc(size);
    secret_to_memory(block, size / 8);
    CHECK(malloc(size)); /* keeps the first from growing in place, or being given back to the kernel */
    return block;
}

static void freed(void) { free(filled(first)); }

/* Between two neighbours, which must keep every byte. */
static void every_size(void) {
    for (size_t size = 16; size < 1200; size += 8) {
        char *before = malloc(size), *block = malloc(size), *after = malloc(size);
        size_t usable = malloc_usable_size(block);
        memset(before, 1, size), memset(after, 2, size), secret_to_memory((unsigned long *)block, usable / 8);
        free(block);
        CHECK(before[size - 1] == 1 && after[0] == 2 && malloc_usable_size(after) >= size);
        for (size_t n = 16; first && n + 8 <= usable; n += 8) CHECK(*(volatile unsigned long *)(block + n) != SECRET);
    }
}

static void by_pointer(void) { ((void (*)(void *))dlsym(RTLD_DEFAULT, "free"))(filled(500)); }

static void sized(void) {
    void *block = realloc(filled(4000), 2100);
    if (first && sdallocx) sdallocx(block, 2100, 0);
    else if (free_sized) free_sized(block, 2100);
    else free(block);
}

static void resized(void) {
    unsigned long *block = first % 16 ? reallocarray(filled(first), second / 8, 8) : realloc(filled(first), second);
    size_t kept = (first < second ? first : second) / 8;
    CHECK(!kept || (block[0] && block[0] == block[kept - 1]));
    if (kept) explicit_bzero(block, 8 * kept);
}

/* It grows into spare room, and then gives some of that up. */
static void regrown(void) {
    unsigned long *block = realloc(realloc(calloc(1, 40000), 48000), 49000);
    secret_to_memory(block + 5500, 600);
    CHECK(realloc(block, 44000));
}

static void from_stdio(void) {
    unsigned long key[64];
    int ends[2];
    secret_to_memory(key, 64);
    CHECK(!pipe(ends) && write(ends[1], key, sizeof key) == sizeof key);
    explicit_bzero(key, sizeof key);
    for (int n = 0; n < 8; n++) CHECK(fdopen(ends[0], "r"));
    FILE *file = fdopen(ends[0], "r");
    CHECK(fgetc(file) != EOF && fdopen(ends[0], "r") && !fclose(file));
}

static long faults(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage), usage.ru_minflt;
}

static long most_kilobytes(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage), usage.ru_maxrss;
}

static void sparse(void) {
    size_t size = 256 << 20;
    long before = most_kilobytes();
    char *block = malloc(size);
    block[0] = block[size / 2] = block[size - 1] = 7;
    block = realloc(block, size + size / 4);
    CHECK(block[0] == 7 && block[size / 2] == 7 && block[size - 1] == 7);
    long faulted = faults();
    free(block);
    CHECK(most_kilobytes() - before < 32 << 10);
    CHECK(!first || faults() - faulted < 100); /* the pages are not even read if the allocator is known to unmap them */
}

/* The secret lies far beyond a run of empty pages. With `first`, the kernel will not take the pages back. */
static void far_in(void) {
    size_t size = 2 << 20;
    free(malloc(2 * size)); /* glibc now keeps blocks of this size in its heap */
    char *block = malloc(size);
    CHECK(malloc(size) && (!first || !mlock(block, size)));
    secret_to_memory((unsigned long *)(block + size / 2), 8), secret_to_memory((unsigned long *)(block + size - 64), 8);
    free(block);
}

static void growing(void) {
    size_t copied = 0, size = 0;
    for (char *block = 0, *grown; size < 8 << 20; block = grown) {
        CHECK(grown = realloc(block, size + 100));
        CHECK(!size || (grown[0] == 1 && grown[size - 1] == 1));
        if (grown != block) copied += size;
        memset(grown + size, 1, 100), size += 100;
    }
    CHECK(!first || copied < 4 * size);
}

static void random_use(void) {
    static unsigned char *blocks[64];
    static size_t sizes[64];
    unsigned seed = 1;
    for (int step = 0; step < 20000; step++) {
        size_t at = rand_r(&seed) % 64, size = 1 + rand_r(&seed) % (1 << rand_r(&seed) % 16);
        if (step % 3 == 0) size = sizes[at] + size % 300;
        if (step % 7 == 0) free(blocks[at]), blocks[at] = 0, sizes[at] = 0;
        CHECK(!size || (blocks[at] = realloc(blocks[at], size)));
        if (!size) continue;
        for (size_t n = 0; n < size && n < sizes[at]; n++) CHECK(blocks[at][n] == (n / 5000 % 2 ? 0 : at + 1));
        CHECK(malloc_usable_size(blocks[at]) >= size);
        sizes[at] = step % 5 ? size : malloc_usable_size(blocks[at]);
        for (size_t n = 0; n < sizes[at]; n++) blocks[at][n] = n / 5000 % 2 ? 0 : at + 1;
    }
}

static void errors(void) {
    volatile size_t huge = SIZE_MAX / 2;
    char *block = strdup("kept");
    CHECK(!dlerror());
    errno = 0, CHECK(!realloc(block, huge) && (errno == ENOMEM || dlsym(RTLD_DEFAULT, "mallctl"))); /* not jemalloc */
    errno = 0, CHECK(!reallocarray(block, huge, 4) && errno == ENOMEM && !strcmp(block, "kept"));
    errno = EDOM, free(realloc(block, 3000)), free(0), CHECK(errno == EDOM);
    CHECK(!dlsym(RTLD_DEFAULT, "no_such_symbol") && (free(malloc(9)), strstr(dlerror(), "no_such_symbol")));
}

/* There is room to extend the block, and none for a second one. */
static void no_room(void) {
    size_t size = 200 << 20;
    char *block = malloc(size);
    block[size - 1] = 7;
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){size + size / 2, RLIM_INFINITY}));
    errno = 0, CHECK((block = realloc(block, size + 99999)) && block[size - 1] == 7 && !errno);
}

static void twice(void) {
    void *volatile block = malloc(40);
    free(block), free(block);
}

static void *churn(void *unused) {
    for (int n = 0; n < 200000; n++) free(realloc(malloc(n % 999), n % 3000));
    return 0;
}

static void forking(void) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, 0, churn, 0));
    for (int n = 0, status; n < 10; n++) {
        if (!fork()) free(realloc(malloc(99), 9999)), _exit(0);
        CHECK(wait(&status) > 0 && !status);
    }
    pthread_join(thread, 0);
}

__attribute__((noinline)) static void use_stack(size_t depth) {
    unsigned long key[8 + depth / 8];
    secret_to_memory(key, 8);
}

static pthread_key_t key;
static void in_destructor(void *unused) { use_stack(900); }
static void *work(void *how) {
    unsigned long near[8];
    secret_to_memory(near, 8), use_stack(3000), use_stack(100000);
    pthread_key_create(&key, in_destructor), pthread_setspecific(key, &key);
    if (first == 1) pthread_exit(how);
    if (first == 2) pthread_cancel(pthread_self()), pthread_testcancel();
    return how;
}
static int work_c11(void *how) { return work(how), -5; }

static void thread(void) {
    pthread_t thread;
    pthread_attr_t attributes;
    void *result;
    pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, 1 << 20);
    if (first == 3) { /* the program's own stack, with a guard page inside it and a neighbour below */
        char *stack = mmap(0, 1 << 18, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memset(stack, 1, 1 << 18), mprotect(stack + 8192, 4096, PROT_NONE), mprotect(stack + 12288, 4096, PROT_READ);
        pthread_attr_setstack(&attributes, stack + 4112, (1 << 18) - 4112);
        CHECK(!pthread_create(&thread, &attributes, work, &key) && !pthread_join(thread, 0) && stack[4111] == 1);
    } else if (first == 4) {
        thrd_t c11;
        int code;
        CHECK(thrd_create(&c11, work_c11, 0) == thrd_success && thrd_join(c11, &code) == thrd_success && code == -5);
    } else {
        CHECK(!pthread_create(&thread, &attributes, work, &key) && !pthread_join(thread, &result));
        CHECK(result == (first == 2 ? PTHREAD_CANCELED : &key));
    }
}

static void *use_some(void *unused) { return use_stack(4096), unused; }
static void least_stack(void) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, 16384);
    CHECK(!pthread_create(&thread, &attributes, use_some, 0) && !pthread_join(thread, 0));
}

static char signal_stack[1 << 16];
static volatile long handled;
static void install(int number, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_ONSTACK | SA_SIGINFO | SA_RESTART}, seen;
    CHECK(!sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, 0));
    CHECK(!sigaction(number, &action, 0) && !sigaction(number, 0, &seen) && seen.sa_sigaction == handler);
}

static void skip_fault(int number, siginfo_t *info, void *context) {
    use_stack(2000), handled++;
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] += 2;
}

/* The secret is in a register when the signal comes. The flags, the red zone and the other registers must survive. */
static void *fault(void *unused) {
    unsigned long key[2], a = 1, c = 2, d = 3, red;
    unsigned char carry;
    install(SIGILL, skip_fault), secret_to_memory(key, 2);
    __asm__ volatile("movups %5, %%xmm9; movq $77, -128(%%rsp); stc; ud2; setc %3; mov -128(%%rsp), %4\n"
                     "pxor %%xmm9, %%xmm9"
                     : "+a"(a), "+c"(c), "+D"(d), "=&r"(carry), "=&r"(red) : "m"(key) : "xmm9", "memory");
    explicit_bzero(key, sizeof key);
    CHECK(handled == 1 && a == 1 && c == 2 && d == 3 && carry && red == 77);
    CHECK(signal(SIGILL, SIG_DFL) == (void *)skip_fault);
    return 0;
}

static void on_signal_stack(void) {
    pthread_t thread;
    first ? pthread_create(&thread, 0, fault, 0), pthread_join(thread, 0) : (fault(0), 0);
}

static greg_t seen_rip, seen_rsp;
static void same_place(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (!handled++) seen_rip = registers[REG_RIP], seen_rsp = registers[REG_RSP];
    if (seen_rip != registers[REG_RIP] || seen_rsp != registers[REG_RSP]) _exit(9);
}

static void queued(void) {
    sigset_t set;
    install(SIGRTMIN, same_place), sigemptyset(&set), sigaddset(&set, SIGRTMIN), sigprocmask(SIG_BLOCK, &set, 0);
    for (int n = 0; n < 500; n++) raise(SIGRTMIN);
    sigprocmask(SIG_UNBLOCK, &set, 0);
    CHECK(handled == 500);
}

static void count(int number, siginfo_t *info, void *context) { handled++; }
static void ordinary(int number) {}
static pthread_t target;
static void *pester(void *unused) {
    for (unsigned n = 0; handled < 5000; n++) {
        pthread_kill(target, n % 3 ? SIGUSR1 : SIGUSR2);
        for (volatile unsigned wait = n % 5000; wait; wait--) {}
    }
    return 0;
}

static void storm(void) {
    pthread_t thread;
    install(SIGALRM, count), install(SIGUSR1, count), signal(SIGUSR2, ordinary), target = pthread_self();
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 50}, {0, 50}}, 0), pthread_create(&thread, 0, pester, 0);
    while (handled < 5000) {
        unsigned long a = 0, c = 0, d = 0;
        __asm__ volatile("1: add $3, %0; inc %1; add $5, %2; cmp $99999, %1; jne 1b" : "+a"(a), "+c"(c), "+D"(d));
        CHECK(a == 3 * c && d == 5 * c && c == 99999);
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, 0), pthread_join(thread, 0);
}

/* How GNU Pth and QEMU make a coroutine: its first frame is that of a handler which has returned. */
static jmp_buf coroutine, home;
static void trampoline(int number, siginfo_t *info, void *context) {
    volatile long local = 42;
    if (setjmp(coroutine)) handled = local, longjmp(home, 1);
}
static void made_by_signal(void) {
    install(SIGUSR2, trampoline), raise(SIGUSR2), sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, 0);
    if (!setjmp(home)) longjmp(coroutine, 1);
    CHECK(handled == 42);
}

/* A stack with no room below it, which is why its program has another for signals. */
static void full_stack(void) {
    static unsigned long area[128];
    install(SIGILL, skip_fault), memset(area, 1, sizeof area);
    __asm__ volatile("xchg %0, %%rsp; ud2; xchg %0, %%rsp" ::"b"(area + 120) : "memory");
    for (int n = 0; n < 128; n++) CHECK(area[n] == 0x0101010101010101);
}

static void plugin(void) {
    void *library = dlopen(getenv("PLUGIN"), RTLD_NOW);
    CHECK(library);
    ((void (*)(int))dlsym(library, "delete_secret"))(first);
}

int main(int count, char **words) {
    first = count > 2 ? atol(words[2]) : 0, second = count > 3 ? atol(words[3]) : 0;
    setvbuf(stdout, 0, _IONBF, 0);
    int known = 0;
#define WHEN(name) if (!strcmp(words[1], #name)) known = 1, name();
    WHEN(freed) WHEN(by_pointer) WHEN(sized) WHEN(resized) WHEN(regrown) WHEN(from_stdio) WHEN(sparse) WHEN(far_in)
    WHEN(growing) WHEN(random_use) WHEN(errors) WHEN(no_room) WHEN(twice) WHEN(forking) WHEN(thread) WHEN(plugin)
    WHEN(every_size) WHEN(on_signal_stack) WHEN(queued) WHEN(storm) WHEN(made_by_signal) WHEN(full_stack) WHEN(least_stack)
    CHECK(known);
    char byte;
    return write(1, "done\n", 5) != 5 || read(0, &byte, 1);
}
