#include "process.h"

#include <cpuid.h>
#include <pthread.h>
#include <ucontext.h>

#include "services/messages.h"
#include "services/signal_mask.h"
#include "services/thread.h"

#pragma weak __errno_location
#pragma weak makecontext
#pragma weak pthread_attr_destroy
#pragma weak pthread_attr_getstack
#pragma weak pthread_getattr_np
#pragma weak pthread_self

enum {
    OWN_STACK = 1 << 20, // a signal handler may run here too. Only the pages that are touched cost anything.
    SLOT = 64,
    POOL_BYTES = 16384 * SLOT, // past this, each slot takes a page from the kernel
    // A process tells the tracer that it has loaded the library by SIGURG, with this value in r8.
    ANNOUNCEMENT_MARK = 0x7A65726F,
    STATE_LEAF = 13,
    AREA_USED = 2688, // no processor puts a wanted component past this, so the area reads as zero from here on
};

extern struct thread *_Atomic threads; // the tracer reads it
extern char pool[POOL_BYTES];
uint64_t enabled_state, component_offsets[COMPONENTS];
struct tally *tally;
static uintptr_t fibre_mark; // the return address that makecontext puts on top of a fibre's stack

static void find_components(void) {
    unsigned eax;
    unsigned ebx;
    unsigned ecx;
    unsigned edx;
    __cpuid(1, eax, ebx, ecx, edx);
    if (ecx & bit_OSXSAVE) {
        __asm__("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
        enabled_state = eax;
    }
    for (unsigned number = 0; number < COMPONENTS; number++) {
        __cpuid_count(STATE_LEAF, number, eax, ebx, ecx, edx);
        component_offsets[number] = enabled_state >> number & 1 ? ebx : AREA_USED;
    }
}

static void announce(void) {
    uint64_t mask = set_signal_mask(all_signals_but(SIGURG));
    system_call_6(SYS_tkill, system_call(SYS_gettid, 0, 0, 0), SIGURG, 0, 0, ANNOUNCEMENT_MARK, 0);
    set_signal_mask(mask);
}

struct tally *attach(void) {
    static bool is_unreachable;
    if (tally || is_unreachable)
        return tally;
    find_components();
    long file = system_call(SYS_open, (long)tally_path, O_RDWR | O_CLOEXEC, 0); // if it fails, so do the next two
    long mapped =
        system_call_6(SYS_mmap, 0, (long)audit_settings.tally_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    system_call(SYS_close, file, 0, 0);
    if (mapped < 0) {
        is_unreachable = true;
        SAY("this process cannot reach the audit, so its calls are not counted");
        return NULL;
    }
    struct tally *shared = (struct tally *)mapped;
    shared->enabled_state |= enabled_state;
    shared->loads++;
    tally = shared;
    if (audit_settings.guarded_count)
        announce();
    return shared;
}

static char *map_or_die(size_t size) {
    char *memory = map_memory(size);
    if (!memory)
        DIE("out of memory");
    return memory;
}

struct thread *find_thread(void) {
    uintptr_t pointer = thread_pointer();
    for (struct thread *thread = threads; thread; thread = thread->next)
        if (thread->pointer == pointer)
            return thread;
    char *memory = map_or_die(OWN_STACK + sizeof(struct thread) + audit_settings.saved_bytes);
    struct thread *thread = (struct thread *)(memory + OWN_STACK);
    thread->pointer = pointer;
    thread->next = threads;
    while (!atomic_compare_exchange_weak(&threads, &thread->next, thread))
        continue;
    return thread;
}

bool is_new_thread(struct thread *thread) {
    long id = system_call(SYS_gettid, 0, 0, 0);
    if (id == thread->id)
        return false;
    thread->high = 0; // first, so that a call made meanwhile passes through
    atomic_signal_fence(memory_order_seq_cst);
    thread->id = id;
    return true;
}

static void find_fibre_mark(void) {
    uintptr_t stack[32];
    ucontext_t context;
    context.uc_link = NULL;
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    makecontext(&context, NULL, 0);
    fibre_mark = *(uintptr_t *)context.uc_mcontext.gregs[REG_RSP];
}

void measure_stack(struct thread *thread) {
    if (!(__errno_location && pthread_self && pthread_getattr_np && pthread_attr_getstack && pthread_attr_destroy))
        return;
    int error = errno;
    if (makecontext)
        find_fibre_mark();
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        void *low;
        size_t size;
        pthread_attr_getstack(&attributes, &low, &size);
        pthread_attr_destroy(&attributes);
        thread->low = (uintptr_t)low;
        thread->high = (uintptr_t)low + size;
    }
    errno = error;
}

bool is_own_stack(const struct thread *thread, const Wide *top) {
    stack_t alternate;
    uintptr_t high = thread->high;
    if ((uintptr_t)top > high || (uintptr_t)&alternate < thread->low)
        return false;
    // A signal stack, or a fibre's, may be an array in a frame of this one.
    alternate.ss_flags = 0;
    system_call(SYS_sigaltstack, 0, (long)&alternate, 0);
    if (alternate.ss_flags & SS_ONSTACK)
        return false;
    for (const Wide *word = top - 1; fibre_mark && (uintptr_t)(word + 1) <= high; word++)
        if (*word == fibre_mark)
            return false;
    return true;
}

void *allocate_slot(void) {
    static _Atomic size_t used;
    size_t at = atomic_fetch_add(&used, SLOT);
    return at < POOL_BYTES ? pool + at : map_or_die(PAGE);
}
