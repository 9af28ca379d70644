#include "process/frames.h"

#include "process/calls.h"
#include "process/code.h"
#include "process/signals.h"

enum {
    CACHE_SIZE = 2048,
    PLACE_BITS = 10,
    LARGEST_FRAME = (1 << 24) - 1,
    LARGEST_FUNCTION = 1 << 16, // or nearly all are smaller
    PUSHED_ARGUMENTS = 256,     // that a prologue seems to reserve, but only one call has
};

uintptr_t fibre_exit;

union step {
    uint64_t word;
    struct {
        uint64_t offset : 24;
        uint64_t reserved : 24; // for FROM_RBP: by the prologue
        uint64_t rbp_words : 8; // RBP_UNCHANGED, RBP_LOST, or its depth
        uint64_t base : 8;
    };
};

// A ring of the steps in the order that they were learnt, so that a walk which is made again reads it in a row.
// `check` is the key xor the step, so that threads and handlers share it with no lock: half an entry is none.
static struct entry {
    uint64_t check, step;
} cache[CACHE_SIZE];
static uint32_t learnt;
static uint16_t places[1 << PLACE_BITS][2]; // by the key's top bits: the last two entries that had them

static union step make_step(const struct frame *frame) {
    struct unwind_rule rule = rule_at(frame->rip - !frame->is_interrupted);
    // The top of a fibre's stack may still hold the return addresses of earlier calls, which would lead up and out.
    if (rule.base == NO_RULE || rule.offset > LARGEST_FRAME ||
        (frame->callee && !may_have_called(&rule, frame->rip, frame->callee)))
        return (union step){0};
    uint32_t reserved = rule.base == FROM_RBP ? reserved_by_prologue(&rule) : 0;
    bool is_rbp_in_reach = rule.rbp_depth % 8 == 0 && rule.rbp_depth != 8 && rule.rbp_depth / 8 <= UINT8_MAX;
    return (union step){.offset = rule.offset & LARGEST_FRAME,
                        .reserved = reserved < LARGEST_FRAME ? reserved & LARGEST_FRAME : LARGEST_FRAME,
                        .rbp_words = is_rbp_in_reach ? (uint8_t)(rule.rbp_depth / 8) : RBP_LOST,
                        .base = (uint8_t)rule.base};
}

static uint16_t *place_of(uint64_t key) {
    return places[key >> (64 - PLACE_BITS)];
}

__attribute__((noinline)) static union step learn_step(struct frame *frame, uint64_t key) {
    uint16_t *place = place_of(key);
    union step step = make_step(frame);
    if (step.base != NO_RULE || !is_lookup_limited()) {
        frame->entry = __atomic_fetch_add(&learnt, 1, __ATOMIC_RELAXED) % CACHE_SIZE;
        __atomic_store_n(&cache[frame->entry].check, key ^ step.word, __ATOMIC_RELAXED);
        __atomic_store_n(&cache[frame->entry].step, step.word, __ATOMIC_RELAXED);
        place[1] = place[0];
        place[0] = frame->entry;
    }
    return step;
}

static bool is_cached(struct frame *frame, size_t entry, uint64_t key, union step *step) {
    frame->entry = entry % CACHE_SIZE;
    step->word = __atomic_load_n(&cache[frame->entry].step, __ATOMIC_RELAXED);
    return (__atomic_load_n(&cache[frame->entry].check, __ATOMIC_RELAXED) ^ step->word) == key;
}

static inline uint64_t key_of(const struct frame *frame) {
    // Two odd numbers with no pattern: the golden ratio's bits, and those of the square root of 2.
    return (frame->rip * 2 + frame->is_interrupted) * 0x9E3779B97F4A7C15 + frame->callee * 0x6A09E667F3BCC909;
}

static inline bool find_step(struct frame *frame, uint64_t key, union step *step) {
    return is_cached(frame, frame->entry + 1U, key, step) || is_cached(frame, place_of(key)[0], key, step) ||
           is_cached(frame, place_of(key)[1], key, step);
}

void forget_unwind_rules(void) {
    for (size_t entry = 0; entry < learnt && entry < CACHE_SIZE; entry++)
        __atomic_store_n(&cache[entry].check, 0, __ATOMIC_RELAXED);
}

static bool step_out_of_handler(struct frame *frame, uintptr_t limit) {
    const struct handler_frame *handler = (const struct handler_frame *)frame->rsp;
    if (limit - frame->rsp < sizeof *handler + CONTEXT_MASK || !handler->must_move)
        return false;
    *frame = interrupted_frame(handler);
    return frame->rsp > (uintptr_t)handler && frame->rsp < limit;
}

// The rule of a function with a frame pointer holds whatever rsp is, so it does not show that rsp is the function's.
static bool is_whole_frame(const struct frame *frame, uintptr_t rbp, uintptr_t reserved) {
    if (rbp + PUSHED_ARGUMENTS < frame->rsp + reserved) // inline assembly has moved rsp into one of its own arrays
        return false;
    // If the function is really in another call, that call's return address lies between its variables and rsp.
    for (const uintptr_t *slot = (const uintptr_t *)frame->rsp; (uintptr_t)slot + reserved < rbp; slot++)
        if (*slot - frame->rip + LARGEST_FUNCTION < 2 * (uintptr_t)LARGEST_FUNCTION &&
            is_own_return_address(frame->rip - 1, *slot, rbp - reserved - (uintptr_t)slot))
            return false;
    return true;
}

static inline bool climb(struct frame *frame, uintptr_t above, union step step, uintptr_t limit) {
    if (above <= frame->rsp || above > limit || above % 8)
        return false;
    const uintptr_t *slot = (const uintptr_t *)above - step.rbp_words;
    if (step.rbp_words != RBP_UNCHANGED) // a function may have popped it, but not beyond the red zone
        frame->rbp = step.rbp_words != RBP_LOST && (uintptr_t)slot >= frame->rsp - RED_ZONE ? slot : NULL;
    frame->callee = frame->rip - !frame->is_interrupted;
    frame->rip = ((const uintptr_t *)above)[-1];
    frame->rsp = above;
    frame->is_interrupted = false;
    return true;
}

bool step_up(struct frame *frame, uintptr_t limit) {
    if (frame->rip == (uintptr_t)handler_returns_here && !frame->is_interrupted)
        return step_out_of_handler(frame, limit);
    union step step;
    if (!find_step(frame, key_of(frame), &step))
        step = learn_step(frame, key_of(frame));
    if (step.base == FROM_RSP)
        return climb(frame, frame->rsp + step.offset, step, limit);
    if (step.base != FROM_RBP || !frame->rbp)
        return false;
    uintptr_t above = *frame->rbp + step.offset;
    return above > frame->rsp && above <= limit && is_whole_frame(frame, *frame->rbp, step.reserved) &&
           climb(frame, above, step, limit);
}

// Takes the usual steps, which are cached and need no frame pointer, with the frame in registers. The step from
// a handler is never cached.
static void take_usual_steps(struct frame *frame, uintptr_t limit) {
    struct frame at = *frame;
    union step step;
    while (!at.is_interrupted && at.rsp != limit && find_step(&at, key_of(&at), &step) && step.base == FROM_RSP &&
           climb(&at, at.rsp + step.offset, step, limit)) {
    }
    *frame = at;
}

bool reaches_root(struct frame *frame, const struct stack *stack) {
    for (take_usual_steps(frame, stack->root); frame->rsp != stack->root; take_usual_steps(frame, stack->root))
        if (!step_up(frame, stack->root))
            return false;
    return stack != &thread.fibre || frame->rip == fibre_exit;
}
