// Wipes the frames that a longjmp leaves. Programs also switch between coroutines with it, and then the frames live on.
#include "heap/zeroing.h"
#include "process/pages.h"
#include "process/signals.h"
#include "process/stacks.h"
#include "process/wiping.h"

#include <setjmp.h>

enum {
    SAVED_RSP = 6, // words of a jmp_buf, in glibc and musl
    SAVED_RIP = 7,
    PUSHED_ARGUMENTS = 64, // by which a function's rsp can differ between two of its calls
    NEARBY_CODE = 256,     // from a setjmp to the longjmp beside it
    LEAST_GAP = 1024,      // that a coroutine leaves on the stack for the one that started it
    REAL_JUMP_BYTES = 64,  // the top of the real function's frame, which our own frames may have left data in
};

// The C library still reads the frames as it jumps, for the cleanups of its own functions. So it is made to jump to
// `land_and_wipe`, with this just below the rsp that was saved.
struct landing {
    uintptr_t low, high, rip;
};

static uintptr_t pointer_guard(void) {
    uintptr_t guard;
    __asm__("mov %%fs:0x30, %0" : "=r"(guard));
    return guard;
}

static uintptr_t unmangle(uintptr_t word) {
    return is_glibc() ? (word >> 17 | word << 47) ^ pointer_guard() : word;
}

static uintptr_t mangle(uintptr_t address) {
    uintptr_t word = address ^ pointer_guard();
    return is_glibc() ? word << 17 | word >> 47 : address;
}

// glibc's cancellation buffers are shorter than a jmp_buf, and have no mask.
static size_t bytes_in_use(const struct __jmp_buf_tag *buffer) {
    return is_glibc() && !buffer->__mask_was_saved ? offsetof(struct __jmp_buf_tag, __saved_mask) : sizeof *buffer;
}

static _Noreturn void jump_and_wipe(struct call *call, uintptr_t low, uintptr_t high) {
    const struct __jmp_buf_tag *buffer = (const struct __jmp_buf_tag *)call->arguments[0];
    void (*jump)(struct __jmp_buf_tag *, int) = call->target;
    int result = (int)call->arguments[1];
    struct __jmp_buf_tag copy;
    copy_bytes(&copy, buffer, bytes_in_use(buffer));
    struct landing *landing = (struct landing *)unmangle((uintptr_t)copy.__jmpbuf[SAVED_RSP]) - 1;
    low = low ? low : stack_pointer() - REAL_JUMP_BYTES;
    high = high ? high : (uintptr_t)landing;
    *landing = (struct landing){low, high, unmangle((uintptr_t)copy.__jmpbuf[SAVED_RIP])};
    copy.__jmpbuf[SAVED_RSP] = (long)mangle((uintptr_t)landing);
    copy.__jmpbuf[SAVED_RIP] = (long)mangle((uintptr_t)land_and_wipe);
    clear_vector_registers();
    jump(&copy, result);
    __builtin_unreachable();
}

// Whether this is `if (!setjmp(mine)) longjmp(yours, 1)`, with room for yours to go on above mine.
static bool is_suspended(const struct frame *frame, uintptr_t target) {
    return frame->rsp == thread.place_rsp && frame->rip - thread.place_rip + NEARBY_CODE < 2 * (uintptr_t)NEARBY_CODE &&
           target - frame->rsp >= LEAST_GAP;
}

// Walks up to the frame that saved the place, if all those below it end with the jump.
static bool reaches_target(struct frame *frame, uintptr_t target, const struct stack *stack) {
    while (frame->rsp + PUSHED_ARGUMENTS < target) {
        bool lives_on = is_suspended(frame, target);
        if (!step_up(frame, stack->root))
            return false;
        if (lives_on && stack == &thread.own && !may_have_frames_below()) {
            thread.suspended_slot = frame->rsp - 8;
            thread.suspended_value = frame->rip;
        }
        if (lives_on)
            return false;
    }
    // A small frame can lie between. There the jump goes to its caller.
    for (struct frame above = *frame; step_up(&above, stack->root) && above.rsp <= target;)
        *frame = above;
    return frame->rsp <= target && !frame->is_interrupted;
}

static void leave_signal_stack(struct call *call) {
    struct frame frame = caller_of(call);
    while (frame.rip != (uintptr_t)handler_returns_here || ((const struct handler_frame *)frame.rsp)->must_move)
        if (!step_up(&frame, thread.signal.root - sizeof(struct handler_frame)))
            return;
    if (((const struct handler_frame *)frame.rsp)->places == thread.places)
        jump_and_wipe(call, wipe_down_to(thread.signal.low, EMPTY_PAGES), thread.signal.root);
}

// It returns only if it cannot wipe, and tells whether the frames are known to end.
static bool leave_frames(struct call *call, uintptr_t target, const struct stack *stack) {
    struct frame frame = caller_of(call);
    if (target < frame.rsp) { // nothing but a coroutine is resumed below the thread's own frames
        thread.has_coroutines_below |= stack == &thread.own && reaches_root(&frame, stack);
        return false;
    }
    if (!reaches_target(&frame, target, stack) || (stack == &thread.own && may_have_frames_below()))
        return false;
    // The landing must not lie where the jump's own arguments are.
    if (target - sizeof(struct landing) >= (uintptr_t)(call->others_saved) &&
        above_protected((uintptr_t)call, target) == (uintptr_t)call)
        jump_and_wipe(call, wipe_if_dead(&frame, stack), 0);
    return true;
}

struct cleanup before_longjmp(struct call *call) {
    uintptr_t here = (uintptr_t)call, target = unmangle(((const uintptr_t *)call->arguments[0])[SAVED_RSP]);
    const struct stack *stack = stack_around(here);
    if (thread.handlers) // not every such jump can be wiped
        give_up_signal_frames();
    thread.handlers = 0;
    if (target == thread.place_rsp)
        thread.place_rsp = 0;
    if (is_within(&thread.signal, here) && here - thread.signal.low >= LEAST_ROOM && !is_within(&thread.signal, target))
        leave_signal_stack(call);
    if (!stack || !is_within(stack, target) || !leave_frames(call, target, stack))
        note_unknown_jump(here, target);
    return (struct cleanup){0, true};
}
