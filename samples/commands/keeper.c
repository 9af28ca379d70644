/* keeper FILE SCENARIO [exit]: leaves the first 32 bytes of FILE in one known place, says "ready", and waits for the
   end of its input. The kernel copies them there, so there is no second copy. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEY 32
#define PAGE 4096
#define UNSUPPORTED 77
#define MEMFD_SECRET 447 /* the system call, which older headers lack */
#define STEP __attribute__((noinline))
#define SCENARIO(name) for (int once = !strcmp(scenario, #name); once; once = 0)

static const char *path, *scenario;
static int exits, placed[2];
static char global_key[KEY];
void *volatile kept;

STEP static void load(void *to) {
    int file = open(path, O_RDONLY);
    if (read(file, to, KEY) != KEY || close(file)) _exit(3);
}

STEP static void finish(void) {
    char byte;
    if (write(1, "ready\n", 6) != 6) _exit(3);
    while (!exits && read(0, &byte, 1) > 0) {}
    _exit(0);
}

static char *pages(size_t size, int flags) {
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) _exit(UNSUPPORTED);
    return start;
}

STEP static void leave_on_stack(void) {
    char frame[8192];
    load(frame);
}

STEP char *obtain(size_t size) {
    char *block = malloc(size);
    kept = malloc(200); /* keeps it from the top of the heap */
    load(block + size - KEY - 8);
    return block;
}

STEP void discard(void *block) {
    free(block);
    kept = NULL;
}

STEP void innocent(size_t size, int frees) {
    kept = malloc(size);
    if (frees) free(kept);
    kept = NULL;
}

STEP void enlarge(void *block) { kept = realloc(block, 5000); }

static void hold_in_registers(int vector) {
    char key[KEY], byte = 0;
    load(key);
    /* Loads, wipes the array, tells the main thread and sleeps, with no call in between. */
    __asm__ volatile("test %%ebx, %%ebx; jz 1f; vmovdqu (%0), %%ymm9; jmp 2f\n"
                     "1: mov 8(%0), %%r14\n"
                     "2: movq $0, (%0); movq $0, 8(%0); movq $0, 16(%0); movq $0, 24(%0)\n"
                     "mov $1, %%eax; mov $1, %%edx; syscall\n"
                     "3: mov $34, %%eax; syscall; jmp 3b"
                     :
                     : "r"(key), "b"(vector), "D"(placed[1]), "S"(&byte)
                     : "rax", "rcx", "rdx", "r11", "r14", "memory");
}

static void *in_thread(void *unused) {
    char key[KEY];
    SCENARIO(ended_thread) return leave_on_stack(), unused;
    SCENARIO(thread_live_stack) load(key);
    SCENARIO(thread_dead_stack) leave_on_stack();
    SCENARIO(thread_live_heap) kept = obtain(100);
    SCENARIO(thread_freed_heap) discard(obtain(100));
    SCENARIO(thread_full_heap) { /* a thread's arena goes on in a new heap after 64 MiB */
        char *block = obtain(2000);
        for (int n = 0; n < 700; n++) kept = malloc(100000);
        discard(block);
    }
    SCENARIO(thread_second_heap) {
        for (int n = 0; n < 700; n++) kept = malloc(100000);
        discard(obtain(100000));
    }
    SCENARIO(general_register) hold_in_registers(0);
    SCENARIO(vector_register) hold_in_registers(1);
    if (write(placed[1], "", 1) != 1) _exit(3);
    for (;;) pause();
}

static void *after_main(void *main_thread) {
    pthread_join((pthread_t)main_thread, NULL);
    discard(obtain(2000));
    finish();
    return NULL;
}

/* Every allocator function, checked for its result. */
static void *churn(void *rounds) {
    for (long round = 0; round < (long)rounds; round++) {
        size_t size = 1 + round * 37 % 3000;
        char *block = calloc(size, 1), *aligned = aligned_alloc(64, 128);
        void *other;
        if (block[size - 1] || (long)aligned % 64 || posix_memalign(&other, 256, size) || (long)other % 256) _exit(4);
        block[0] = round;
        block = realloc(block, 2 * size);
        if (block[0] != (char)round || realloc(block, (size_t)kept - 4096)) _exit(4);
        free(block), free(aligned), free(other), free(kept);
    }
    return NULL;
}

static void ignore(int number) { (void)number; }

int main(int count, char **arguments) {
    char key[KEY], byte;
    pthread_t threads[4];
    path = arguments[1], scenario = arguments[2], exits = count > 3;
    if (pipe(placed)) return 3;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* for gcore, where Yama is on */

    SCENARIO(live_stack) load(key);
    SCENARIO(dead_stack) leave_on_stack();
    SCENARIO(global) load(global_key);
    SCENARIO(live_heap) kept = obtain(100);
    SCENARIO(large_block) kept = obtain(1 << 20);
    SCENARIO(cached_block) discard(obtain(100));
    SCENARIO(binned_block) discard(obtain(2000));
    SCENARIO(moved_block) enlarge(obtain(100));
    SCENARIO(reused_block) discard(obtain(100)), innocent(100, 0);
    SCENARIO(twice_freed_block) discard(obtain(100)), innocent(100, 1);
    SCENARIO(fast_block) {
        char *others[7], *block = obtain(100);
        for (int n = 0; n < 7; n++) others[n] = kept = malloc(100);
        for (int n = 0; n < 7; n++) discard(others[n]); /* fills the thread's cache */
        discard(block);
    }
    SCENARIO(stdio) {
        FILE *file = fopen(path, "r");
        kept = malloc(200);
        getc(file), fclose(file);
    }
    SCENARIO(mapped_file) kept = mmap(NULL, 3 * PAGE, PROT_READ, MAP_PRIVATE, open(path, O_RDONLY), 0);
    SCENARIO(across_mappings) {
        char *start = pages(2 * PAGE, MAP_PRIVATE);
        load(start + PAGE - 5), mprotect(start, PAGE, PROT_READ);
    }
    SCENARIO(no_access) {
        char *start = pages(PAGE, MAP_PRIVATE);
        load(start), mprotect(start, PAGE, PROT_NONE);
    }
    SCENARIO(not_dumped) { /* as sodium_malloc and OpenSSL's secure heap lay it out */
        char *start = pages(3 * PAGE, MAP_PRIVATE);
        mprotect(start, PAGE, PROT_NONE), mprotect(start + 2 * PAGE, PAGE, PROT_NONE);
        madvise(start + PAGE, PAGE, MADV_DONTDUMP), load(start + PAGE);
    }
    SCENARIO(not_dumped_heap) madvise((void *)((long)(obtain(3 * PAGE) + 3 * PAGE - KEY) & -PAGE), PAGE, MADV_DONTDUMP);
    SCENARIO(not_dumped_stack) {
        char *page = (char *)((long)key & -PAGE) - 4 * PAGE;
        load(page), madvise(page, PAGE, MADV_DONTDUMP);
    }
    SCENARIO(sparse) load(pages(1L << 40, MAP_PRIVATE) + (1L << 39));
    SCENARIO(paged_out) {
        char *start = pages(PAGE, MAP_PRIVATE);
        load(start), madvise(start, PAGE, MADV_PAGEOUT);
    }
    SCENARIO(shared) { /* the page keeps its content, but leaves this process's page table */
        char *start = pages(16 * PAGE, MAP_SHARED);
        load(start + PAGE), madvise(start, 16 * PAGE, MADV_DONTNEED);
    }
    SCENARIO(secret_memory) {
        int file = syscall(MEMFD_SECRET, 0);
        if (file < 0 || ftruncate(file, PAGE)) return UNSUPPORTED;
        load(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    }
    SCENARIO(ended_thread) pthread_create(threads, NULL, in_thread, NULL), pthread_join(threads[0], NULL);
    SCENARIO(ended_main) pthread_create(threads, NULL, after_main, (void *)pthread_self()), pthread_exit(NULL);
    SCENARIO(vector_register) if (!__builtin_cpu_supports("avx")) return UNSUPPORTED;
    if (!strncmp(scenario, "thread_", 7) || strstr(scenario, "_register"))
        if (pthread_create(threads, NULL, in_thread, NULL) || read(placed[0], &byte, 1) != 1) return 3;
    SCENARIO(child) {
        if (!fork()) discard(obtain(2000)), _exit(0);
        wait(NULL);
    }
    SCENARIO(daemon) { /* outlives its parent, and allocates from new call sites once it is on its own */
        if (!fork()) {
            kept = obtain(100), kept = NULL;
            if (write(placed[1], "", 1) != 1 || read(0, &byte, 1) < 0) _exit(3);
            churn((void *)10), puts("went on"), exit(0);
        }
        if (read(placed[0], &byte, 1) != 1) return 3;
    }
    SCENARIO(plugins) /* the second is mapped where the first was */
        for (int n = 3; n < 5; n++) {
            void *plugin = dlopen(arguments[n], RTLD_NOW);
            char *block = ((char *(*)(void))dlsym(plugin, "entry"))();
            if (n == 4) load(block);
            dlclose(plugin);
        }
    SCENARIO(crash) discard(obtain(2000)), raise(SIGTRAP);
    SCENARIO(churn) {
        signal(SIGALRM, ignore), ualarm(500, 500);
        for (int n = 0; n < 4; n++) pthread_create(threads + n, NULL, churn, (void *)5000);
        for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
        ualarm(0, 0), discard(obtain(2000));
    }
    SCENARIO(epoll) { /* fails with EINTR if a tracer so much as stops it */
        struct epoll_event event = {EPOLLIN};
        int poller = epoll_create1(0);
        epoll_ctl(poller, EPOLL_CTL_ADD, 0, &event);
        return write(1, "ready\n", 6) != 6 || epoll_wait(poller, &event, 1, -1) != 1;
    }
    finish();
}
