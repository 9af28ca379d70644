/* What a program can notice of the library that wipes its memory. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "scenario.h"

#ifndef __GLIBC__
#define mallopt(...) 0
#endif

static void *block_between_others(size_t size) {
    mallopt(M_MMAP_THRESHOLD, 8 << 20);
    char *block = aligned_alloc(4096, size);
    CHECK(block && malloc(size));
    return block;
}

/* `first` says how the page is protected. The rest of the block holds the secret. */
static void protected_page(void) {
    char *block = block_between_others(64 << 10), *page = block + 8192;
    secret_to_memory((unsigned long *)(block + 4096), 8), secret_to_memory((unsigned long *)(page + 4096), 8), *page = 1;
    if (first == 0) CHECK(!mprotect(page, 4096, PROT_NONE));
    if (first == 1) CHECK(!mprotect(page, 4096, PROT_READ));
    if (first == 2) CHECK(!syscall(SYS_mprotect, page, 4096, PROT_NONE));
    if (first == 3) CHECK(mmap(page, 4096, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == page);
    if (first == 4) CHECK(!mprotect(block, 64 << 10, PROT_NONE) && !mprotect(block, 64 << 10, PROT_READ | PROT_WRITE));
    free(block);
}

/* As a fibre's stack is. glibc unmaps it or, with `first`, joins it to the heap's end, and writes to neither. */
static void guard_first(void) {
    mallopt(M_MMAP_THRESHOLD, first ? 8 << 20 : 4096);
    char *block = first ? malloc(1 << 20) : valloc(1 << 20);
    if (first) free(block), malloc(2 * 4096 - (long)block % 4096 - 8), block = malloc(1 << 20);
    CHECK((long)block % 4096 == 0 && !mprotect(block, 4096, PROT_NONE));
    free(block);
}

/* A block of `first` MiB grows in steps. With `second`, it is in glibc's heap. */
static void peak(void) {
    struct rusage before, after;
    size_t size = first << 20;
    char *block = 0;
    if (second) mallopt(M_MMAP_MAX, 0);
    getrusage(RUSAGE_SELF, &before);
    for (size_t used = 0; used < size; used += 1 << 16) memset((block = realloc(block, used + (1 << 16))) + used, 1, 1 << 16);
    getrusage(RUSAGE_SELF, &after);
    for (size_t n = 0; n < size; n++) CHECK(block[n] == 1);
    CHECK(after.ru_maxrss - before.ru_maxrss < (size + size / 8) >> 10);
}

/* A large block must move, since another is in its way. With `first`, it merges with a free one before it. */
static void large_move(void) {
    mallopt(M_MMAP_THRESHOLD, 8 << 20);
    char *before = malloc(5000);
    unsigned long *block = malloc(200000);
    size_t words = malloc_usable_size(block) / 8;
    CHECK(malloc(5000));
    secret_to_memory(block, words);
    if (first) free(before);
    block = realloc(block, 300000);
    for (size_t n = 0; n < words; n++) CHECK(block[n] && block[n] == block[0]);
    explicit_bzero(block, 8 * words);
}

static void mapping_shrinks(void) {
    unsigned long *block = malloc(1 << 20);
    secret_to_memory(block + 40000, 2000);
    CHECK(realloc(block, 8 * 40000));
}

static void *measure_room(void *room) {
    pthread_attr_t attributes;
    size_t size;
    char *low;
    pthread_getattr_np(pthread_self(), &attributes), pthread_attr_getstack(&attributes, (void **)&low, &size);
    return *(long *)room = (char *)__builtin_frame_address(0) - low, NULL;
}

static void print_room(void) {
    pthread_attr_t attributes;
    pthread_t thread;
    long room;
    pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, first);
    CHECK(!pthread_create(&thread, first ? &attributes : 0, measure_room, &room) && !pthread_join(thread, 0));
    printf("%ld\n", room), exit(0);
}

/* Everything that is wiped, between two calls that mark the trace. */
static char signal_stack[1 << 16];
static void nothing(int number) {}
static void *everything(void *unused) {
    jmp_buf place;
    volatile char *sparse = malloc(1 << 20), *dense = malloc(100000);
    sparse[0] = dense[0] = 1, free((void *)sparse), free((void *)dense);
    sigaltstack(&(stack_t){signal_stack, 0, sizeof signal_stack}, 0), raise(SIGUSR1), raise(SIGUSR2);
    if (!setjmp(place)) leave_secret(100000), longjmp(place, 1);
    return usleep(1), unused;
}
static void *no_heap(void *unused) { return unused; }

static void traced(void) {
    pthread_t thread;
    free(malloc(1)), raw_call(SYS_getppid, 0, 0, 0);
    signal(SIGUSR1, nothing), sigaction(SIGUSR2, &(struct sigaction){.sa_handler = nothing, .sa_flags = SA_ONSTACK}, 0);
    if (first == 0) everything(0);
    else CHECK(!pthread_create(&thread, 0, first == 1 ? everything : no_heap, 0) && !pthread_join(thread, 0));
}

static __thread unsigned long zeros[8], filled[8] = {1, 2, 3};
static void (*use_plugins_variable)(void);
static void *use_variables(void *unused) {
    CHECK(!zeros[0] && filled[2] == 3);
    if (first == 0) secret_to_memory(zeros, 8), secret_to_memory(filled, 8);
    if (first == 1) use_plugins_variable();
    return unused;
}

static void thread_locals(void) {
    pthread_t thread;
    use_plugins_variable = dlsym(dlopen(getenv("PLUGIN"), RTLD_NOW), "use_variable");
    for (int n = 0; n < 3; n++) CHECK(!pthread_create(&thread, 0, use_variables, 0) && !pthread_join(thread, 0));
}

/* A destructor that runs in every round, after ours, still sees its variables. */
static pthread_key_t key;
static void again(void *round) { CHECK(zeros[0] == 5), pthread_setspecific(key, round); }
static void *set_key(void *unused) { return zeros[0] = 5, pthread_key_create(&key, again), pthread_setspecific(key, &key), unused; }
static void last_destructor(void) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, 0, set_key, 0) && !pthread_join(thread, 0));
}

static void many_threads(void) {
    pthread_t threads[300];
    for (int n = 0; n < 300; n++) CHECK(!pthread_create(threads + n, 0, no_heap, threads + n));
    for (long n = 0, result; n < 300; n++) CHECK(!pthread_join(threads[n], (void **)&result) && result == (long)(threads + n));
}

#ifdef __GLIBC__
static void deep_bound(void) {
    void *module = dlopen(getenv("PLUGIN"), (first ? RTLD_NOW : RTLD_LAZY) | RTLD_DEEPBIND);
    CHECK(module);
    if (!getenv("FREE_AT_LOAD")) ((void (*)(void))dlsym(module, "free_secret"))();
}

/* A program from before glibc 2.3.2 has another kind of condition variable. */
int old_init(pthread_cond_t *, void *), old_wait(pthread_cond_t *, pthread_mutex_t *, struct timespec *);
__asm__(".symver old_init, pthread_cond_init@GLIBC_2.2.5; .symver old_wait, pthread_cond_timedwait@GLIBC_2.2.5");
static void old_condition(void) {
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    union { pthread_cond_t condition; long words[6]; } both = {0};
    old_init(&both.condition, 0), pthread_mutex_lock(&mutex), old_wait(&both.condition, &mutex, &(struct timespec){0});
    CHECK(both.words[0] > 4096 && !both.words[1]); /* a pointer to the present kind */
}
#endif

int main(int count, char **words) {
    read_arguments(count, words);
    WHEN(protected_page) WHEN(guard_first) WHEN(peak) WHEN(large_move) WHEN(mapping_shrinks) WHEN(print_room) WHEN(traced)
    WHEN(thread_locals) WHEN(last_destructor) WHEN(many_threads)
#ifdef __GLIBC__
    WHEN(deep_bound) WHEN(old_condition)
#endif
    return 2;
}
