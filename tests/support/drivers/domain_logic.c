/* `domain_logic TEST` runs the C of runtime/isolation by itself, with this file in the place of the assembly. */
#include <assert.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "isolation/keys.c"
#include "isolation/protected_heap.h"
#include "isolation/regions.h"
#include "isolation/stack_pool.h"

enum { STACK_SIZE = 1 << 20, KEPT = 256, LEAST_AGE = 64, CALLS = 1000 };

const struct settings isolation_settings = {STACK_SIZE, KEYS_OFF};
struct domain own_domain;
uintptr_t domain_offset;
uint32_t level = 1;
uint8_t tripwire_enabled;
void detect(void) {}
bool is_protected_page(uintptr_t address) { return false; }
void forget_pages(uintptr_t start, size_t size) {}
static bool copies_stacks;
bool look_for_stack_copier(void) { return copies_stacks; }

/* An outer frame, which names its stack in the word below its address. */
static struct cell *frames[CALLS];
static struct cell *call(int number) { return pool_find_stack((uintptr_t)&frames[number + 1]); }

static bool is_mapped(uintptr_t address) { return msync((void *)(address / PAGE * PAGE), PAGE, 0) == 0; }

static bool is_all(const unsigned char *block, size_t size, int byte) {
    return !size || (block[0] == byte && !memcmp(block, block + 1, size - 1));
}

/* As a callback starts. */
static char *suspend(struct cell *stack) {
    stack->ticket = own_domain.age, stack->thread = thread_pointer();
    own_domain.away[thread_hash(stack->thread)]++;
    stack->suspended = stack->low + stack->size - 2 * PAGE;
    return strcpy((char *)stack->suspended, "frames");
}

static void blocks(void) {
    struct { unsigned char *start; size_t size; } live[64] = {0};
    srand(1);
    for (int round = 0; round < 5000; round++) {
        int n = rand() % 64;
        size_t size = rand() % (2 << rand() % 19), alignment = 1 << rand() % 14, kept = 0;
        assert(is_all(live[n].start, live[n].size, n + 1));
        if (live[n].start && size && rand() % 2) {
            kept = size < live[n].size ? size : live[n].size;
            live[n].start = resize_protected(live[n].start, size);
        } else {
            if (live[n].start) free_protected(live[n].start);
            live[n].start = allocate_protected(size, alignment);
            assert((uintptr_t)live[n].start % alignment == 0 && is_all(live[n].start, size, 0));
        }
        size_t capacity = measure_protected(live[n].start);
        assert(is_protected(live[n].start) && capacity >= size && is_all(live[n].start, kept, n + 1));
        memset(live[n].start, n + 1, live[n].size = capacity);
    }
    assert(!is_protected(live) && !is_protected(NULL));
    assert(!allocate_protected(-1, 0) && !allocate_protected(1, 1UL << 63));
    assert(!resize_protected(live[0].start, -1) && errno == ENOMEM && is_all(live[0].start, live[0].size, 1));
}

static void untouched_pages(void) {
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before);
    char *block = allocate_protected(128 << 20, 0);
    block[64 << 20] = 1;
    assert((block = resize_protected(block, 256 << 20))[64 << 20] == 1);
    free_protected(block), getrusage(RUSAGE_SELF, &after);
    assert(after.ru_maxrss - before.ru_maxrss < 16 << 10);
}

static void regions(void) {
    struct cell *wide = map_region(HEAP, 3 * GRANULE), *stack = map_region(STACK, STACK_SIZE);
    uintptr_t low = wide->low, end = low + wide->size;
    assert(region_at(low, HEAP) == wide && region_at(end - 1, HEAP) == wide && region_at(stack->low, STACK) == stack);
    assert(!region_at(low - 1, HEAP) && !region_at(end, HEAP) && !region_at(low, STACK));
    assert(stack->low < (uintptr_t)&low && !map_region(HEAP, (size_t)CELL_COUNT * GRANULE));
    unmap_region(wide);
    assert(!region_at(end - 1, HEAP) && !is_mapped(low - 1) && !is_mapped(end - 1));
    /* Another owner of the domain's whole stretch of addresses. */
    size_t stretch = (size_t)CELL_COUNT * GRANULE / 2;
    uintptr_t taken = (stack->low / GRANULE + 1) * GRANULE;
    assert(mmap((void *)taken, stretch, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) == (void *)taken);
    assert(map_region(HEAP, PAGE)->low - taken >= stretch);
}

static void idle_stacks(void) {
    struct cell *first = call(0), *second = call(1);
    assert(first != second && frames[0] == first && frames[1] == second);
    first->caller = 0;
    assert(call(2) == first && own_domain.last_used[thread_hash(thread_pointer())] == first);
    first->caller = 0, retire_stacks();
    assert(!is_mapped(first->low) && is_mapped(second->low) && call(3) != first);
}

static void waiting_calls(void) {
    static char *kept[CALLS];
    int whole = 0;
    for (int n = 0; n < 2 * KEPT; n++) kept[n] = suspend(call(n));
    for (int n = 0; n < 2 * KEPT; n++) {
        struct cell *stack = frames[n];
        assert(stack->caller == (uintptr_t)&frames[n + 1] && is_mapped(stack->low) == !stack->is_shrunk);
        if (stack->is_shrunk) pool_grow_again(stack, stack->suspended);
        else whole++;
        assert(!strcmp(kept[n], "frames") && is_all((void *)stack->low, PAGE, 0));
    }
    assert(whole < 8 && pool_find_suspended());
}

static int stacks_after_abandoned_calls(void) {
    int count = 0;
    for (int n = 0; n < CALLS; n++) {
        struct cell *stack = call(0);
        assert(!stack->suspended && is_all((void *)(stack->low + stack->size - 2 * PAGE), PAGE, 0));
        suspend(stack), frames[0] = NULL;
    }
    for (struct cell *stack = own_domain.first_stack; stack; stack = stack->next) count++;
    return count;
}

static void abandoned_calls(void) {
    assert(stacks_after_abandoned_calls() <= KEPT + LEAST_AGE);
    assert(!pool_find_suspended() && !own_domain.away[thread_hash(thread_pointer())]);
}

static void copied_stacks(void) {
    copies_stacks = true;
    assert(stacks_after_abandoned_calls() == CALLS && pool_find_suspended());
}

static void filter(void) {
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_pkey_alloc, 0, 1),
                                  BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    assert(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}));
    uint64_t mask = ~all_signals_but(SIGUSR1);
    set_signal_mask(mask), signal(SIGCHLD, _exit);
    assert(is_filtered() && !passes_filter() && allocate_key() <= 0);
    assert(set_signal_mask(0) == mask && waitpid(-1, NULL, __WALL) < 0 && prctl(PR_GET_DUMPABLE) == 1);
}

#define TEST(name) if (!strcmp(words[1], #name)) return name(), 0
int main(int count, char **words) {
    TEST(blocks); TEST(untouched_pages); TEST(regions); TEST(idle_stacks); TEST(waiting_calls);
    TEST(abandoned_calls); TEST(copied_stacks); TEST(filter);
    return 1;
}
