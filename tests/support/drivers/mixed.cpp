/* Runs seeded scripts on a generated library. Whenever the library calls back, the script picks what happens next. */
#include "mixed.h"

#include <alloca.h>
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "residue.h"

enum { FIBRES = 6, STACK = 1 << 20, DEEPEST = 5, FUEL = 4, CALLS = 4, WATCHED = 160 << 10 };
enum { TAG_STEP = 0x10001, MOST_TAGS = 1 << 20 };
/* Stacks this far apart compete for the same hints. */
static const long ALIAS = 1 << 30;
enum Action { NOTHING, REENTER, REENTER_LAST, JUMP, THROW, YIELD, SIGNAL, FORK, ACTIONS };

struct Fibre {
    ucontext_t context;
    char *stack, *saved, *saved_from;
    bool is_copied, is_done;
    int open, barrier; /* calls that are open, and the first that a jump or an exception may land in */
    jmp_buf landings[DEEPEST + 1];
};

static struct Tally {
    long returned, dirty, thrown, dirty_after_throw, actions[ACTIONS];
} *tally;
static Fibre fibres[FIBRES], *running;
static ucontext_t scheduler;
static unsigned long state, checksum;
static long tags;
static Fibre *owners[MOST_TAGS]; /* by the number of a call */
static bool is_child;

static unsigned long pick(unsigned long bound) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % bound;
}

static inline __attribute__((always_inline)) bool holds(long tag) {
    const volatile long *at;
    __asm__ volatile("mov %%rsp, %0" : "=r"(at));
    const volatile long *end = at - WATCHED / 8 > (long *)running->stack ? at - WATCHED / 8 : (long *)running->stack;
    while (--at >= end)
        if ((*at ^ TAG_MASK) == tag) return true;
    return false;
}

static long back(void *, long tag, long fuel);

static inline __attribute__((always_inline)) const entry *any_entry() {
    int count = 0;
    while (entries[count].function) count++;
    return &entries[pick(count)];
}

__attribute__((noinline)) static long checked_call() {
    const long tag = ++tags * TAG_STEP;
    owners[tags] = running;
    const int level = running->open++;
    const entry *chosen = any_entry();
    volatile long result = -1;
    if (!_setjmp(running->landings[level])) {
        try {
            auto variadic = (long (*)(void *, long, long, int, ...))chosen->function;
            result = chosen->is_variadic ? variadic((void *)back, tag, FUEL, 7, 1L, 2L, 3L, 4L, 5L, 6L, 7L)
                                         : chosen->function((void *)back, tag, FUEL);
            tally->dirty += holds(tag);
            tally->returned++;
        } catch (int wanted) {
            tally->dirty_after_throw += holds(tag);
            tally->thrown++;
            if (wanted < level) throw;
        }
    }
    running->open = level;
    checksum = checksum * 31 + result;
    return result;
}

static void handle(int) {
    int barrier = running->barrier;
    running->barrier = running->open;
    checked_call();
    running->barrier = barrier;
}

__attribute__((noinline)) static long act(Action action) {
    int landing = running->barrier + pick(running->open - running->barrier), status = 0;
    if (action == REENTER) return checked_call();
    if (action == JUMP) _longjmp(running->landings[landing], 1);
    if (action == THROW) throw landing;
    if (action == SIGNAL) raise(SIGUSR1);
    if (action == YIELD) {
        __asm__ volatile("lea -256(%%rsp), %0" : "=r"(running->saved_from));
        swapcontext(&running->context, &scheduler);
    }
    if (action == FORK) { /* the child returns through every open call, up to its next switch */
        if (pid_t child = fork()) waitpid(child, &status, 0);
        else is_child = true;
    }
    return status;
}

static long back(void *, long tag, long fuel) {
    static const Action choices[] = {NOTHING, NOTHING, REENTER, REENTER, REENTER_LAST, REENTER_LAST,
                                     YIELD,   YIELD,   YIELD,   JUMP,    THROW,        SIGNAL};
    Action action = pick(100) ? choices[pick(sizeof choices / sizeof *choices)] : is_child ? NOTHING : FORK;
    if (!tally->actions[FORK]) action = FORK; /* some libraries seldom call back */
    if (running->open >= DEEPEST && (action == REENTER || action == SIGNAL)) action = NOTHING;
    if (action == REENTER && pick(running->open)) action = NOTHING;
    tally->actions[action]++;
    if (action != REENTER_LAST) return act(action);
    const entry *chosen = any_entry();
    return ((long (*)(void *, long, long, int, ...))chosen->function)((void *)back, tag, fuel, 0);
}

static void fibre_main() {
    for (int n = 0; n < CALLS; n++) {
        __asm__ volatile("" : : "r"(alloca(16 * pick(40))) : "memory");
        checked_call();
    }
    running->is_done = true;
}

/* The unwritten parts of a fibre's frames hold what another one left. To bring that back is the program's own doing. */
static void save_stack(Fibre *fibre, size_t size) {
    long *words = (long *)memcpy(fibre->saved, fibre->saved_from, size);
    for (size_t n = 0; n < size / sizeof *words; n++) {
        unsigned long tag = words[n] ^ TAG_MASK;
        if (tag % TAG_STEP == 0 && tag / TAG_STEP <= (unsigned long)tags && owners[tag / TAG_STEP] != fibre) words[n] = 0;
    }
}

/* Each turn is on a new thread. A copied stack comes and goes as greenlet's do: only the part in use. */
static void *take_turn(void *) {
    Fibre *fibre = running;
    char *top = fibre->stack + STACK;
    if (!fibre->context.uc_link) {
        getcontext(&fibre->context);
        fibre->context.uc_stack = {fibre->stack, 0, STACK};
        fibre->context.uc_link = &scheduler;
        makecontext(&fibre->context, fibre_main, 0);
    } else if (fibre->is_copied) {
        memcpy(fibre->saved_from, fibre->saved, top - fibre->saved_from);
    }
    swapcontext(&scheduler, &fibre->context);
    if (is_child) _exit(checksum & 127);
    if (fibre->is_copied && !fibre->is_done) save_stack(fibre, top - fibre->saved_from);
    return nullptr;
}

static void run_script(char *memory, long seed) {
    state = seed;
    for (long n = 0; n < FIBRES; n++) {
        bool is_copied = n < 3;
        char *stack = memory + (is_copied ? 0 : (n - 2) * (seed % 2 ? ALIAS : STACK));
        fibres[n] = Fibre{.stack = stack, .saved = memory + (FIBRES + n) * STACK, .is_copied = is_copied};
    }
    for (int left = FIBRES; left;) {
        if ((running = &fibres[pick(FIBRES)])->is_done) continue;
        pthread_t thread;
        pthread_create(&thread, nullptr, take_turn, nullptr);
        pthread_join(thread, nullptr);
        left -= running->is_done;
    }
    SHOW("%ld %lx", seed, checksum);
}

SCENARIO(scripts) {
    const int anonymous = MAP_ANONYMOUS | MAP_NORESERVE;
    tally = (Tally *)mmap(nullptr, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | anonymous, -1, 0);
    char *memory = (char *)mmap(nullptr, FIBRES * ALIAS, PROT_READ | PROT_WRITE, MAP_PRIVATE | anonymous, -1, 0);
    struct sigaction action = {};
    action.sa_handler = handle;
    action.sa_flags = SA_NODEFER;
    sigaction(SIGUSR1, &action, nullptr);
    Dl_info unwinder;
    dladdr(dlsym(RTLD_DEFAULT, "_Unwind_RaiseException"), &unwinder);
    puts(unwinder.dli_fname);
    /* Most scripts get stacks on which no call was abandoned yet, since only there is a hint ever believed. */
    for (long seed = 0; seed < atol(getenv("SCRIPTS")); seed++) run_script(memory + seed * 3 / 4 * 16 * STACK, seed);
    for (long count : tally->actions) report_figure(count ? "taken" : "never_taken", count);
    report_figure("returned", tally->returned);
    report_figure("dirty", tally->dirty);
    report_figure("thrown", tally->thrown);
    report_figure("dirty_after_throw", tally->dirty_after_throw);
}
