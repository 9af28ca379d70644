// Learns a new thread's stack without a system call, and wipes it as the thread ends, for glibc keeps it to use again.
//
// Each new thread sets a key, whose destructor runs however the thread ends. The destructor asks to be run again until
// the last round, so that it comes after the program's own.
#include "heap/zeroing.h"
#include "process/code.h"
#include "process/pages.h"
#include "process/signals.h"
#include "process/stacks.h"
#include "process/thread_locals.h"
#include "process/wiping.h"

#include <pthread.h>
#include <threads.h>

// Before glibc 2.34 these are in libpthread, which an image may lack. Then nothing calls the exports below.
#pragma weak pthread_getattr_default_np
#pragma weak pthread_attr_getstack
#pragma weak pthread_attr_getstacksize
#pragma weak pthread_attr_setstacksize
#pragma weak pthread_key_create
#pragma weak pthread_key_delete
#pragma weak pthread_getspecific
#pragma weak pthread_setspecific

enum {
    ROUNDS = 4, // PTHREAD_DESTRUCTOR_ITERATIONS
    GLIBC_KEYS = 1024,
    MUSL_KEYS = 128,
    LAUNCHES = 64,
    MUSL_ABOVE_ROOT = 1024, // more than its frames and ours take above a thread's function
};

// What a new thread is told. Those in the pool spare it a `free`, for which glibc would make it an arena.
struct launch {
    void *function, *argument;
    uintptr_t supplied_low;
    size_t stack_size;
    bool is_taken;
};
static struct launch pool[LAUNCHES];
static pthread_key_t key_plus_one;
static bool is_memory_locked, has_started_thread;

void *enter_thread(void *launch);

struct cleanup before_mlockall(struct call *call) {
    (void)call;
    is_memory_locked = true;
    return NO_CLEANUP;
}

static bool has_later_destructor(pthread_key_t key) {
    while (++key < (is_glibc() ? GLIBC_KEYS : MUSL_KEYS))
        if (pthread_getspecific(key))
            return true;
    return false;
}

static void end_thread(void *round) {
    pthread_key_t key = key_plus_one - 1;
    if ((uintptr_t)round < ROUNDS) {
        pthread_setspecific(key, (char *)round + 1);
        return;
    }
    if (!has_later_destructor(key))
        reset_thread_locals();
    if (!is_within(&thread.own, stack_pointer()) && stack_pointer() - thread.own.root > PAGE)
        return; // with musl, a thread can end on a fibre's stack
    // glibc gives all but the top of its own stacks back to the kernel, which refuses locked pages.
    bool is_kept_whole = thread.has_supplied_stack || is_memory_locked;
    wipe_stack_below(above_protected(thread.own.low, stack_pointer()), is_kept_whole ? UINT32_MAX : EMPTY_PAGES);
}

// Made only with the first thread, so that a program with one thread has every key.
static void make_key(void) {
    pthread_key_t key, none = 0;
    if (!__atomic_load_n(&key_plus_one, __ATOMIC_ACQUIRE) && !pthread_key_create(&key, end_thread) &&
        !__atomic_compare_exchange_n(&key_plus_one, &none, key + 1, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
        pthread_key_delete(key);
}

static struct launch *take_launch(void) {
    for (struct launch *launch = pool; launch < pool + LAUNCHES; launch++)
        if (!__atomic_exchange_n(&launch->is_taken, true, __ATOMIC_ACQUIRE))
            return launch;
    return routes.first_malloc(sizeof(struct launch));
}

static void give_back(struct launch *launch) {
    if ((uintptr_t)launch - (uintptr_t)pool < sizeof pool)
        __atomic_store_n(&launch->is_taken, false, __ATOMIC_RELEASE);
    else
        routes.first_free(launch);
}

// Never lower than the real one. pthread_getattr_np would allocate, and ask the kernel for the thread's affinity.
static uintptr_t lowest_address(const struct launch *launch, uintptr_t root) {
    if (launch->supplied_low)
        return launch->supplied_low;
    if (!is_glibc()) // musl adds the thread's storage to the size
        return page_above(root + MUSL_ABOVE_ROOT - launch->stack_size);
    // glibc puts its record of the thread at the very top, less than a page down unless it must be aligned further.
    return page_above(pthread_self() + 1 + extra_tls_alignment() - launch->stack_size);
}

struct start {
    void *function, *argument;
};

struct start begin_thread(struct launch *launch, uintptr_t root);
struct start begin_thread(struct launch *launch, uintptr_t root) {
    struct start start = {launch->function, launch->argument};
    thread.has_supplied_stack = launch->supplied_low;
    thread.own.low = lowest_address(launch, root);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    thread.own.root = root;
    give_back(launch);
    if (key_plus_one && thread.own.low < root && root - thread.own.low <= UINT32_MAX)
        pthread_setspecific(key_plus_one - 1, (void *)1);
    return start;
}

static struct launch *prepare(const pthread_attr_t *attributes, void *function, void *argument) {
    make_key();
    if (!__atomic_exchange_n(&has_started_thread, true, __ATOMIC_RELAXED)) {
        find_thread_locals();
        avoid_loader_lock_after_fork();
    }
    struct launch *launch = take_launch();
    if (!launch)
        return NULL; // a thread that is not wiped is better than none
    void *low = NULL;
    size_t size = 0;
    bool is_supplied = !pthread_attr_getstack(attributes, &low, &size) && (uintptr_t)low + size;
    pthread_attr_getstacksize(attributes, &launch->stack_size);
    launch->supplied_low = is_supplied ? (uintptr_t)low : 0;
    launch->function = function;
    launch->argument = argument;
    return launch;
}

static int finish(int error, struct launch *launch) {
    if (error)
        give_back(launch);
    else
        adopt_set_id_handler();
    return error;
}

EXPORTED int pthread_create(pthread_t *created, const pthread_attr_t *given, void *(*function)(void *),
                            void *argument) {
    __typeof__(pthread_create) *next = NEXT(pthread_create);
    if (!next)
        return EAGAIN;
    pthread_attr_t attributes; // a shallow copy of the program's, which must not be destroyed
    if (given)
        copy_bytes(&attributes, given, sizeof attributes);
    else if (!is_glibc() || pthread_getattr_default_np(&attributes))
        pthread_attr_init(&attributes);
    struct launch *launch = prepare(&attributes, function, argument);
    // The program gets the room that it would have had.
    if (launch && !launch->supplied_low && launch->stack_size < SIZE_MAX / 2)
        pthread_attr_setstacksize(&attributes, launch->stack_size += added_to_stacks());
    int error = launch ? finish(next(created, &attributes, enter_thread, launch), launch)
                       : next(created, given, function, argument);
    if (!given)
        pthread_attr_destroy(&attributes);
    return error;
}

EXPORTED int thrd_create(thrd_t *created, thrd_start_t function, void *argument) {
    __typeof__(thrd_create) *next = NEXT(thrd_create);
    if (!next)
        return thrd_error;
    pthread_attr_t usual;
    pthread_attr_init(&usual);
    struct launch *launch = prepare(&usual, function, argument);
    pthread_attr_destroy(&usual);
    if (!launch)
        return next(created, function, argument);
    return finish(next(created, (thrd_start_t)(uintptr_t)enter_thread, launch), launch);
}
