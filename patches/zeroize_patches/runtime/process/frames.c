#include "process/frames.h"

#include "process/calls.h"
#include "process/code.h"
#include "process/signals.h"

enum { CACHE_BITS = 11, LEAST_FRAME_UNIT = 256 };

uintptr_t fibre_exit;

union step {
    uint64_t word;
    struct {
        uint32_t offset;
        uint16_t least_frame; // for FROM_RBP
        uint8_t rbp_words;    // RBP_UNCHANGED, RBP_LOST, or its depth
        uint8_t base;
    };
};

// `check` is the key xor the step, so that threads and handlers share the cache with no lock: half an entry is none.
static struct entry {
    uint64_t check, step;
} cache[1 << CACHE_BITS];
static bool has_cached;

static union step make_step(const struct frame *frame) {
    struct unwind_rule rule = rule_at(frame->rip - !frame->is_interrupted);
    // The top of a fibre's stack may still hold the return addresses of earlier calls, which would lead up and out.
    if (rule.base == NO_RULE || (frame->callee && !may_have_called(&rule, frame->rip, frame->callee)))
        return (union step){0};
    uint32_t least = rule.base == FROM_RBP ? reserved_by_prologue(&rule) / LEAST_FRAME_UNIT : 0;
    bool is_rbp_in_reach = rule.rbp_depth % 8 == 0 && rule.rbp_depth != 8 && rule.rbp_depth / 8 <= UINT8_MAX;
    return (union step){.offset = rule.offset,
                        .least_frame = least < UINT16_MAX ? (uint16_t)least : UINT16_MAX,
                        .rbp_words = is_rbp_in_reach ? (uint8_t)(rule.rbp_depth / 8) : RBP_LOST,
                        .base = (uint8_t)rule.base};
}

__attribute__((noinline)) static union step learn_step(const struct frame *frame, uint64_t key, struct entry *entry) {
    union step step = make_step(frame);
    if (step.base != NO_RULE || !is_lookup_limited()) {
        has_cached = true;
        __atomic_store_n(&entry->check, key ^ step.word, __ATOMIC_RELAXED);
        __atomic_store_n(&entry->step, step.word, __ATOMIC_RELAXED);
    }
    return step;
}

static union step step_from(const struct frame *frame) {
    // Two odd numbers with no pattern: the golden ratio's bits, and those of the square root of 2.
    uint64_t key = (frame->rip * 2 + frame->is_interrupted) * 0x9E3779B97F4A7C15 + frame->callee * 0x6A09E667F3BCC909;
    struct entry *entry = &cache[key >> (64 - CACHE_BITS)];
    union step step = {__atomic_load_n(&entry->step, __ATOMIC_RELAXED)};
    return (__atomic_load_n(&entry->check, __ATOMIC_RELAXED) ^ step.word) == key ? step : learn_step(frame, key, entry);
}

void forget_unwind_rules(void) {
    for (struct entry *entry = cache; has_cached && entry < cache + (1 << CACHE_BITS); entry++)
        if (__atomic_load_n(&entry->check, __ATOMIC_RELAXED))
            __atomic_store_n(&entry->check, 0, __ATOMIC_RELAXED);
}

static bool step_out_of_handler(struct frame *frame, uintptr_t limit) {
    const struct handler_frame *handler = (const struct handler_frame *)frame->rsp;
    if (limit - frame->rsp < sizeof *handler + CONTEXT_MASK || !handler->must_move)
        return false;
    *frame = interrupted_frame(handler);
    return frame->rsp > (uintptr_t)handler && frame->rsp < limit;
}

bool step_up(struct frame *frame, uintptr_t limit) {
    if (frame->rip == (uintptr_t)handler_returns_here && !frame->is_interrupted)
        return step_out_of_handler(frame, limit);
    union step step = step_from(frame);
    if (step.base == NO_RULE || (step.base == FROM_RBP && !frame->rbp))
        return false;
    uintptr_t above = (step.base == FROM_RBP ? *frame->rbp : frame->rsp) + step.offset;
    // With less than its prologue takes, inline assembly has moved rsp into one of the function's own arrays.
    if (above < frame->rsp + 8 + (uintptr_t)step.least_frame * LEAST_FRAME_UNIT || above > limit || above % 8)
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

bool reaches_root(struct frame *frame, const struct stack *stack) {
    while (frame->rsp != stack->root)
        if (!step_up(frame, stack->root))
            return false;
    return stack != &thread.fibre || frame->rip == fibre_exit;
}
