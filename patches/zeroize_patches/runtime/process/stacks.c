#include "process/stacks.h"

#include "process/offsets.h"
#include "process/pages.h"
#include "process/wiping.h"

#include <sys/auxv.h>
#include <sys/resource.h>
#include <ucontext.h>

_Static_assert(offsetof(struct thread, place_rsp) == THREAD_PLACE_RSP &&
                   offsetof(struct thread, place_rip) == THREAD_PLACE_RIP &&
                   offsetof(struct thread, places) == THREAD_PLACES &&
                   offsetof(struct thread, own.root) == THREAD_OWN_ROOT,
               "");

enum {
    LARGEST_FIRST_STACK = 1 << 30, // for a limit of "unlimited"
    GROWTH = 8 * PAGE,
    SIGNAL_ROOM = 4 * PAGE, // a signal can come while `extend_stack` has moved rsp
    // Some programs keep a canary or a fibre's own record at the bottom of a stack that they supply.
    SPARED_BOTTOM = 512,
};

_Thread_local struct thread thread;
static uintptr_t first_stack_top, first_stack_low;
// Coroutines may have frames below rsp on a fibre. It holds for the process, since a fibre may go on in another thread.
static bool may_fibres_be_shared;
HIDDEN uintptr_t real_main;
void enter_main(void);

static void limit_first_stack(rlim_t limit) {
    uintptr_t size = limit < LARGEST_FIRST_STACK ? limit : LARGEST_FIRST_STACK;
    uintptr_t low = page_above(first_stack_top - size) + SIGNAL_ROOM;
    if (first_stack_top > size && low > first_stack_low)
        first_stack_low = low;
}

void start_first_stack(void) {
    if (first_stack_top)
        return;
    // The program's path is the last thing on the stack.
    const char *path = (const char *)getauxval(AT_EXECFN);
    uintptr_t here = stack_pointer(), top = page_above((uintptr_t)path + PATH_MAX);
    struct rlimit limit = {0, 0};
    if (top < here || top - here > LARGEST_FIRST_STACK ||
        system_call_6(SYS_prlimit64, 0, RLIMIT_STACK, 0, (long)&limit, 0, 0))
        return;
    first_stack_top = top;
    limit_first_stack(limit.rlim_cur);
    thread.own = (struct stack){first_stack_low, here}; // until `enter_main` knows the root
    thread.mapped_low = page_below(here);
}

struct cleanup before_start_main(struct call *call) {
    start_first_stack(); // musl runs the constructors from here
    if (thread.mapped_low) {
        real_main = call->arguments[0];
        call->arguments[0] = (uintptr_t)enter_main;
    }
    return NO_CLEANUP;
}

static struct cleanup before_limit(uintptr_t resource, uintptr_t limit) {
    if ((int)resource == RLIMIT_STACK && limit)
        limit_first_stack(((const struct rlimit *)limit)->rlim_cur);
    return NO_CLEANUP;
}

struct cleanup before_setrlimit(struct call *call) {
    return before_limit(call->arguments[0], call->arguments[1]);
}

// Another process's limit is not told apart, except that a lower one than our own costs some depth.
struct cleanup before_prlimit(struct call *call) {
    return before_limit(call->arguments[1], call->arguments[2]);
}

// glibc never uses these words of a context. They say that makecontext was given the context's stack, and its root.
static unsigned long long *fibre_marks(const ucontext_t *context) {
    return (unsigned long long *)context->uc_mcontext.__reserved1;
}

static uintptr_t fibre_check(const ucontext_t *context, uintptr_t root) {
    return ~((uintptr_t)context->uc_stack.ss_sp * 3 + context->uc_stack.ss_size * 5 + root);
}

struct cleanup before_makecontext(struct call *call) {
    ucontext_t *context = (ucontext_t *)call->arguments[0];
    uintptr_t low = (uintptr_t)context->uc_stack.ss_sp, high = low + context->uc_stack.ss_size;
    if (is_within(&thread.own, low) && high <= (uintptr_t)call) {
        struct frame frame = caller_of(call);
        thread.has_coroutines_below |= stack_around(frame.rsp) == &thread.own && reaches_root(&frame, &thread.own);
    }
    if (is_within(&thread.fibre, high - 1) && current_fibre_around((uintptr_t)call) && high <= (uintptr_t)call)
        may_fibres_be_shared = true;
    if (is_glibc()) { // above the root it puts the arguments that do not fit in registers, and uc_link
        int count = (int)call->arguments[2];
        uintptr_t words = 1 + (count > REGISTER_ARGUMENTS ? (uintptr_t)count - REGISTER_ARGUMENTS : 0);
        uintptr_t root = (high - 8 * words) / 16 * 16;
        fibre_marks(context)[0] = root;
        fibre_marks(context)[1] = fibre_check(context, root);
    }
    return NO_CLEANUP;
}

static struct cleanup before_switch(const ucontext_t *to) {
    if (!is_glibc())
        return NO_CLEANUP;
    thread.is_on_fibre = false;
    struct stack stack = {(uintptr_t)to->uc_stack.ss_sp + SPARED_BOTTOM, fibre_marks(to)[0]};
    uintptr_t rsp = (uintptr_t)to->uc_mcontext.gregs[REG_RSP];
    if (fibre_marks(to)[1] == fibre_check(to, stack.root) && is_within(&stack, rsp)) {
        if (!fibre_exit && rsp + 8 == stack.root)
            fibre_exit = *(const uintptr_t *)rsp;
        thread.fibre.root = 0; // a handler must not see half of each
        __atomic_signal_fence(__ATOMIC_SEQ_CST);
        thread.fibre.low = stack.low;
        __atomic_signal_fence(__ATOMIC_SEQ_CST);
        thread.fibre.root = stack.root;
        __atomic_signal_fence(__ATOMIC_SEQ_CST);
        thread.is_on_fibre = true;
    }
    return NO_CLEANUP;
}

struct cleanup before_setcontext(struct call *call) {
    return before_switch((const ucontext_t *)call->arguments[0]);
}

struct cleanup before_swapcontext(struct call *call) {
    thread.places++;
    return before_switch((const ucontext_t *)call->arguments[1]);
}

static const struct stack *if_around(const struct stack *stack, uintptr_t address) {
    return is_within(stack, address) && address - stack->low >= LEAST_ROOM ? stack : NULL;
}

const struct stack *stack_around(uintptr_t address) {
    // A fibre that was an array on the thread's stack may be long gone, and then only a walk can tell.
    return if_around(is_within(&thread.own, address) ? &thread.own : &thread.fibre, address);
}

const struct stack *current_fibre_around(uintptr_t address) {
    return thread.is_on_fibre ? if_around(&thread.fibre, address) : NULL;
}

void note_unknown_jump(uintptr_t from, uintptr_t to) {
    if (is_within(&thread.fibre, from) && is_within(&thread.fibre, to))
        may_fibres_be_shared = true;
    thread.is_on_fibre = false;
}

bool may_have_frames_below(void) {
    if (thread.suspended_slot && *(const uintptr_t *)thread.suspended_slot != thread.suspended_value)
        thread.suspended_slot = 0; // ordinary calls have gone over them
    return thread.has_coroutines_below || thread.suspended_slot;
}

uintptr_t wipe_down_to(uintptr_t low, uint32_t empty_pages) {
    uintptr_t here = stack_pointer();
    wipe_stack_below(above_protected(low, here), empty_pages);
    return here - 8;
}

// The kernel maps the first thread's stack as it is used, so it is extended only as far as the wipe must look.
static uintptr_t wipe_first_stack(void) {
    uintptr_t here = stack_pointer();
    if (thread.mapped_low > here)
        thread.mapped_low = page_below(here);
    for (uint32_t empty_pages = EMPTY_PAGES;;) {
        uintptr_t floor = above_protected(thread.mapped_low, here), lower = thread.mapped_low - GROWTH;
        uintptr_t end = (uintptr_t)wipe_stack_below(floor, empty_pages);
        if (end >= floor || floor != thread.mapped_low)
            break;
        empty_pages = (uint32_t)((page_above(here) - end) / PAGE); // the next pass finds empty all that this one wiped
        lower = above_protected(lower > first_stack_low ? lower : first_stack_low, floor);
        if (lower >= floor)
            break;
        extend_stack(lower);
        thread.mapped_low = lower;
    }
    return here - 8;
}

uintptr_t wipe_if_dead(struct frame *frame, const struct stack *stack) {
    if (!reaches_root(frame, stack))
        return 0;
    if (stack != &thread.own)
        return may_fibres_be_shared ? 0 : wipe_down_to(stack->low, EMPTY_PAGES);
    if (may_have_frames_below())
        return 0;
    if (thread.mapped_low)
        return wipe_first_stack();
    return wipe_down_to(stack->low + (thread.has_supplied_stack ? SPARED_BOTTOM : 0), EMPTY_PAGES);
}
