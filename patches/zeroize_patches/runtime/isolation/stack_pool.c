#include "stack_pool.h"

#include "regions.h"
#include "services/messages.h"
#include "symbols/symbols.h"

#pragma weak dl_iterate_phdr

enum {
    KEPT_WHOLE = 4, // suspended stacks before any is shrunk
    KEPT = 256,     // stacks before any is taken away
    SUSPECTS = 32,  // looked at before one more stack is made
    LEAST_AGE = 64, // a call is spared until this many later ones have found no idle stack
    RED_ZONE = 128,
    RETIRED = 1,       // as a caller
    BEING_CHANGED = 1, // as the rsp of a suspended call, which cannot resume meanwhile
};

// Calls `has_stack_copier`, keeps the vector registers, and wipes what the loader left on the stack.
bool look_for_stack_copier(void);

// greenlet copies a waiting stack away and back, so in its process an overwritten frame proves nothing.
static int is_stack_copier(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size;
    (void)unused;
    struct symbol_table table = symbols_of(file);
    return find_address(&table, "PyInit__greenlet") != NULL;
}

bool has_stack_copier(void) {
    return dl_iterate_phdr(is_stack_copier, NULL);
}

// Where an outer frame names its stack.
static struct cell *volatile *stack_of(uintptr_t frame) {
    return (struct cell *volatile *)frame - 1;
}

// The kernel reads the word as a signal set, and then refuses the request.
static bool is_readable(uintptr_t word) {
    return (word ^ stack_pointer()) < PAGE ||
           system_call_6(SYS_rt_sigprocmask, -1, (long)word, 0, sizeof(uint64_t), 0, 0) != -EFAULT;
}

// Whether the outer frame of the stack's call no longer names it.
static bool is_gone(const struct cell *stack) {
    struct domain *domain = current_domain();
    uintptr_t frame = stack->caller;
    if (frame <= RETIRED || domain->copies_stacks)
        return false;
    uintptr_t word = (uintptr_t)stack_of(frame);
    if (!is_readable(word)) // it is unmapped, or else under some key
        return system_call(SYS_msync, (long)(word / PAGE * PAGE), PAGE, 0) == -ENOMEM;
    if (*stack_of(frame) == stack)
        return false;
    domain->copies_stacks = look_for_stack_copier();
    return !domain->copies_stacks;
}

// Keeps a suspended call from resuming, until the rsp that this gives is put back. Gives 0 for any other call.
static uintptr_t hold(struct cell *stack) {
    uintptr_t rsp = stack->suspended;
    return rsp > BEING_CHANGED && atomic_compare_exchange_strong(&stack->suspended, &rsp, BEING_CHANGED) ? rsp : 0;
}

// The stack's call no longer counts as one that this thread has suspended.
static void end_absence_of(struct cell *stack, uintptr_t thread) {
    if (thread && atomic_compare_exchange_strong(&stack->thread, &thread, 0))
        current_domain()->away[thread_hash(thread)]--;
}

static uintptr_t lowest_kept(uintptr_t rsp) {
    return (rsp - RED_ZONE) / PAGE * PAGE;
}

static void shrink(struct cell *stack) {
    uintptr_t rsp = hold(stack);
    if (!rsp)
        return;
    if (!stack->is_shrunk) {
        stack->is_shrunk = true;
        unmap(stack->low - GUARD_PAGES, lowest_kept(rsp));
    }
    stack->suspended = rsp;
}

static _Noreturn void give_up(void) {
    DIE("out of memory for a private stack");
}

static void make_whole(struct cell *stack, uintptr_t end) {
    if (!map_stack_below(stack, end))
        give_up();
    stack->is_shrunk = false;
}

void pool_grow_again(struct cell *stack, uintptr_t rsp) {
    make_whole(stack, lowest_kept(rsp));
}

// Takes the stack if its call was abandoned. It gets new pages, so that what that call held is gone.
static bool take_if_abandoned(struct cell *stack, uintptr_t frame, unsigned least_age) {
    struct domain *domain = current_domain();
    uintptr_t rsp = hold(stack);
    if (rsp) {
        if ((uint16_t)(domain->age - stack->ticket) < least_age || !is_gone(stack)) {
            stack->suspended = rsp;
            return false;
        }
        end_absence_of(stack, stack->thread);
    } else if (stack->thread != thread_pointer() || stack->suspended || !is_gone(stack)) {
        return false; // a signal handler may have jumped out of a running call, but only its own thread can tell
    }
    stack->ticket = (uint16_t)domain->age;
    *stack_of(frame) = stack;
    stack->caller = frame;
    uintptr_t top = stack->low + stack->size;
    unmap(rsp && stack->is_shrunk ? lowest_kept(rsp) : stack->low - GUARD_PAGES, top);
    make_whole(stack, top);
    stack->suspended = 0;
    return true;
}

// Goes on round the stacks from where the last search ended.
static struct cell *take_abandoned(uintptr_t frame, size_t suspects, unsigned least_age) {
    struct domain *domain = current_domain();
    while (suspects--) {
        struct cell *stack = domain->next_suspect;
        if (!stack)
            stack = domain->first_stack;
        if (!stack)
            break;
        domain->next_suspect = stack->next;
        if (stack->size >= isolation_settings.stack_size && take_if_abandoned(stack, frame, least_age))
            return stack;
    }
    return NULL;
}

static struct cell *take_idle(uintptr_t frame) {
    for (struct cell *stack = current_domain()->first_stack; stack; stack = stack->next) {
        uintptr_t nobody = 0;
        if (stack->caller || stack->size < isolation_settings.stack_size)
            continue;
        *stack_of(frame) = stack; // first: a frame that does not name its stack counts as gone
        if (atomic_compare_exchange_strong(&stack->caller, &nobody, frame))
            return stack;
    }
    return NULL;
}

static void add_to_pool(struct cell *stack, uintptr_t caller) {
    struct domain *domain = current_domain();
    stack->caller = caller;
    stack->next = domain->first_stack;
    while (!atomic_compare_exchange_weak(&domain->first_stack, &stack->next, stack))
        continue;
}

static struct cell *take_new(uintptr_t frame) {
    struct cell *stack = map_region(STACK, isolation_settings.stack_size);
    if (stack) {
        *stack_of(frame) = stack;
        add_to_pool(stack, frame);
    }
    return stack;
}

void map_idle_stack(void) {
    lock_regions_again();
    struct cell *stack = map_region(STACK, isolation_settings.stack_size);
    if (stack)
        add_to_pool(stack, 0);
}

// Shrinks all but a few of the suspended stacks, and gives the number of all stacks.
static size_t shrink_suspended(void) {
    size_t count = 0;
    size_t whole = 0;
    for (struct cell *stack = current_domain()->first_stack; stack; stack = stack->next, count++)
        if (stack->suspended && !stack->is_shrunk && ++whole > KEPT_WHOLE)
            shrink(stack);
    return count;
}

static struct cell *take_when_all_are_busy(uintptr_t frame) {
    current_domain()->age++;
    size_t count = shrink_suspended();
    struct cell *stack = count >= KEPT ? take_abandoned(frame, SUSPECTS, LEAST_AGE) : NULL;
    if (!stack)
        stack = take_new(frame);
    if (!stack)
        stack = take_abandoned(frame, count + 1, 1);
    if (!stack)
        give_up();
    return stack;
}

struct cell *pool_find_stack(uintptr_t frame) {
    lock_regions_again();
    struct cell *stack = take_idle(frame);
    if (!stack)
        stack = take_when_all_are_busy(frame);
    current_domain()->last_used[thread_hash(thread_pointer())] = stack;
    return stack;
}

struct cell *pool_find_suspended(void) {
    uintptr_t thread = thread_pointer();
    for (struct cell *stack = current_domain()->first_stack; stack; stack = stack->next) {
        if (stack->thread != thread || !stack->suspended)
            continue;
        if (!is_gone(stack))
            return stack;
        end_absence_of(stack, thread);
    }
    return NULL;
}

void pool_yield_processor(void) {
    system_call(SYS_sched_yield, 0, 0, 0);
}

void retire_stacks(void) {
    for (struct cell *stack = current_domain()->first_stack; stack; stack = stack->next) {
        uintptr_t nobody = 0;
        if (atomic_compare_exchange_strong(&stack->caller, &nobody, RETIRED))
            unmap(stack->low - GUARD_PAGES, stack->low + atomic_exchange(&stack->size, 0));
    }
}
