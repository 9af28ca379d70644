/* `stronger SCENARIO LIBRARY [N...]` plays the attackers that --isolate and --wipe-heap are for. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "secret.h"
#include "stronger.h"

static void *library;
#define CALL(name) ((__typeof__(&name))dlsym(library, #name))

/* Never in the clear in this program, so that a core file shows only the library's copies. */
static volatile unsigned long inverted = ~SECRET;
static int secrets(const void *start, const void *end) {
    int count = 0;
    for (const volatile unsigned long *word = start; (const void *)word < end; word++) count += ~*word == inverted;
    return count;
}

static int mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    int count = 0;
    for (int byte; (byte = getc(maps)) != EOF;) count += byte == '\n';
    return fclose(maps), count;
}

static void in_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    pthread_create(&thread, 0, run, argument), pthread_join(thread, 0);
}

static void nothing(const void *key) {}
static void *call_once(void *unused) { return CALL(hold)(nothing), unused; }

static void reenter(const void *key) { call_once(0); }

/* The spy exists before the call, as a thread made during one would share its rights. */
static pthread_barrier_t turn;
static const void *volatile seen;
static void show_to_spy(const void *key) { seen = key, pthread_barrier_wait(&turn), pthread_barrier_wait(&turn); }
static void with_spy(void *(*spy)(void *), void *argument) {
    pthread_t thread;
    pthread_barrier_init(&turn, 0, 2), pthread_create(&thread, 0, spy, argument);
    printf("result %ld\n", CALL(hold_with)(1, 2, 3, 4, 5, show_to_spy, 6, 7)), pthread_join(thread, 0);
}

static void *read_ordinary_stack(void *top) {
    pthread_barrier_wait(&turn), printf("found %d\n", secrets((char *)top - 16384, top)), pthread_barrier_wait(&turn);
    return 0;
}

static __thread sigjmp_buf recover;
static void on_fault(int number, siginfo_t *info, void *context) { siglongjmp(recover, info->si_code); }
static const char *read_private_stack(void) {
    int code = sigsetjmp(recover, 1);
    if (!code) return *(const volatile char *)seen, "readable";
    return code == SEGV_PKUERR ? "SEGV_PKUERR" : "another fault";
}
static void *spy_on_private_stack(void *unused) {
    pthread_barrier_wait(&turn), printf("other thread: %s\n", read_private_stack()), pthread_barrier_wait(&turn);
    return 0;
}

static volatile int handled;
static void on_signal(int number) { handled++; }
static void raise_and_reenter(const void *key) { raise(SIGUSR1), call_once(0); }
static void keys(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, 0);
    with_spy(spy_on_private_stack, 0);
    printf("outside a call: %s\n", read_private_stack());
    signal(SIGUSR1, on_signal);
    long result = CALL(hold)(raise_and_reenter);
    printf("signal: %ld %d\n", result, handled);
}

/* The filter gives `within` for the system calls from `low` to `high`, and `outside` for the others. */
static void install_filter(unsigned low, unsigned high, unsigned within, unsigned outside) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JGE, low, 0, 2),
        BPF_JUMP(BPF_JMP | BPF_JGT, high, 1, 0),
        BPF_STMT(BPF_RET, within),
        BPF_STMT(BPF_RET, outside),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){5, rules}))
        exit(1);
}

static unsigned char output[4000];
static void peek(const void *unused) { printf("meanwhile %x\n", output[0]); }
void dump_core(const void *key) { __asm__ volatile(""); }

int main(int count, char **words) {
    setvbuf(stdout, 0, _IONBF, 0);
    const char *scenario = words[1], *path = words[2];
    size_t first = count > 3 ? atol(words[3]) : 0, second = count > 4 ? atol(words[4]) : 0;
    int before = mappings();
    if (!(library = dlopen(path, RTLD_NOW))) return puts(dlerror()), 1;
#define WHEN(name) if (!strcmp(scenario, name))
    WHEN("spy") with_spy(read_ordinary_stack, __builtin_frame_address(0));
    WHEN("keys") keys();
    WHEN("threads") {
        in_thread(call_once, 0), before = mappings();
        for (size_t n = 0; n < first; n++) in_thread(call_once, 0);
        printf("gained %d\n", mappings() - before);
    }
    WHEN("unload") {
        for (int n = 0; n < 2000; n++) call_once(0), dlclose(library), library = dlopen(path, RTLD_NOW);
        dlclose(library), printf("gained %d\n", mappings() - before);
    }
    WHEN("fork") call_once(0), fork() ? wait(0) : printf("child %ld\n", CALL(hold)(nothing));
    WHEN("exhausted") setrlimit(RLIMIT_AS, &(struct rlimit){1, 1}), CALL(hold)(reenter), puts("called");
    WHEN("late-filter") {
        install_filter(SYS_pkey_mprotect, SYS_pkey_free, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
        dup2(1, 2), printf("nested %ld\n", CALL(hold)(reenter)), dlclose(library), puts("closed");
    }
    WHEN("no-mapping") install_filter(SYS_mmap, SYS_munmap, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW), call_once(0), _exit(0);
    WHEN("output") {
        memset(output, 0x99, sizeof output);
        int same = CALL(derive)(output, first, peek) == output && !CALL(derive)(0, first, peek);
        printf("%d %x %x %x\n", same, output[0], output[first - 2], output[first - 1]);
    }
    char *heap = sbrk(0) - (1 << 17);
    WHEN("free") CALL(free_secret)(first), printf("found %d\n", secrets(heap, sbrk(0)));
    WHEN("resize") {
        int intact = CALL(resize_secret)(first, second);
        printf("intact %d\nfound %d\n", intact, secrets(heap, sbrk(0)));
    }
    WHEN("delete") ((void (*)(int))dlsym(library, "delete_secret"))(first), printf("found %d\n", secrets(heap, sbrk(0)));
    WHEN("release") CALL(free_secret)(512), printf("intact %d\n", CALL(resize_secret)(512, 4096));
    WHEN("core") CALL(free_secret)(512), CALL(hold)(dump_core);
}
