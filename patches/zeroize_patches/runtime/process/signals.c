#include "process/signals.h"

#include "heap/zeroing.h"
#include "process/isolated_calls.h"
#include "process/pages.h"
#include "process/stacks.h"

#include <signal.h>

#define IS_AT(field, offset) (offsetof(struct handler_frame, field) == (offset))
#define IS_REGISTER_AT(name, offset) (offsetof(ucontext_t, uc_mcontext.gregs[name]) == (offset))
_Static_assert(IS_AT(function, HANDLER_FUNCTION) && IS_AT(signal, HANDLER_SIGNAL) && IS_AT(info, HANDLER_INFO) &&
                   IS_AT(top, HANDLER_TOP) && IS_AT(rsp, HANDLER_RSP) && IS_AT(places, HANDLER_PLACES) &&
                   IS_AT(must_move, HANDLER_MUST_MOVE) && IS_AT(return_address, HANDLER_BYTES),
               "");
_Static_assert(IS_REGISTER_AT(REG_RDI, CONTEXT_RDI) && IS_REGISTER_AT(REG_RAX, CONTEXT_RAX) &&
                   IS_REGISTER_AT(REG_RCX, CONTEXT_RCX) && IS_REGISTER_AT(REG_RSP, CONTEXT_RSP) &&
                   IS_REGISTER_AT(REG_RIP, CONTEXT_RIP) && IS_REGISTER_AT(REG_EFL, CONTEXT_RFLAGS) &&
                   IS_REGISTER_AT(REG_CSGSFS, CONTEXT_CS) && offsetof(ucontext_t, uc_sigmask) == CONTEXT_MASK &&
                   offsetof(ucontext_t, uc_mcontext.fpregs) == CONTEXT_REGISTER_AREA,
               "");

enum { LARGEST_KERNEL_FRAME = 1 << 15, RESUME_FLAG = 1 << 16 }; // with AMX a frame takes 11 KiB
enum { AREA_ALIGNMENT = 64, MAGIC_AT = 464 };                   // of the kernel's register area

// Nonzero while every handler has a thunk, and each signal's frame and its handler's have been wiped on return. A
// hardened library then needs no tripwire. Once it has fallen to 0 it stays there.
EXPORTED uint32_t zeroize_rewrite_wipes_signal_frames;
static bool has_given_up, has_set_id_thunk;

// Each handler is installed as a thunk that stands for it alone, for good. A program that gets hold of a thunk, by a
// raw system call say, can then call or reinstall it as it would the handler.
HIDDEN sighandler_t handlers[THUNKS];
extern HIDDEN const char thunks[THUNKS][THUNK_BYTES], resume_wiping[], resume_wiping_backwards[];

void give_up_signal_frames(void) {
    has_given_up = true;
    __atomic_store_n(&zeroize_rewrite_wipes_signal_frames, 0, __ATOMIC_SEQ_CST);
}

void start_signals(void) {
    if (!routes.is_single_threaded) // an older glibc has installed that handler already
        adopt_set_id_handler();
    // musl's own signals come and go unseen.
    if (is_glibc() && routes.is_first_sigaction)
        __atomic_store_n(&zeroize_rewrite_wipes_signal_frames, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&has_given_up, __ATOMIC_SEQ_CST))
        give_up_signal_frames();
}

static sighandler_t handler_of(sighandler_t installed) {
    uintptr_t index = ((uintptr_t)installed - (uintptr_t)thunks) / THUNK_BYTES;
    return index < THUNKS ? handlers[index] : installed;
}

static sighandler_t thunk_for(sighandler_t given) {
    if ((intptr_t)given <= (intptr_t)SIG_HOLD)
        return given;
    sighandler_t handler = handler_of(given);
    for (size_t index = 0; index < THUNKS; index++) {
        sighandler_t taken = NULL;
        if (__atomic_compare_exchange_n(&handlers[index], &taken, handler, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST) ||
            taken == handler)
            return (sighandler_t)(uintptr_t)thunks[index];
    }
    give_up_signal_frames();
    stop_watching_domains();
    return handler;
}

static int install(__typeof__(sigaction) *next, int number, const struct sigaction *action, struct sigaction *old) {
    struct sigaction with_thunk;
    if (action) {
        copy_bytes(&with_thunk, action, sizeof with_thunk);
        with_thunk.sa_handler = thunk_for(action->sa_handler);
    }
    int result = next(number, action ? &with_thunk : NULL, old);
    if (!result && old)
        old->sa_handler = handler_of(old->sa_handler);
    return result;
}

EXPORTED int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    return install(NEXT(sigaction), number, action, old);
}

EXPORTED __typeof__(sigaction) other_sigaction __asm__("__sigaction");
int other_sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    need_routes();
    return install(routes.next[routes.next[ROUTE___sigaction] ? ROUTE___sigaction : ROUTE_sigaction], number, action,
                   old);
}

static sighandler_t set_handler(enum route route, int number, sighandler_t handler) {
    need_routes();
    __typeof__(signal) *next = routes.next[route];
    return next ? handler_of(next(number, thunk_for(handler))) : SIG_ERR;
}

#define DEFINE_SETTER(name)                                                                                            \
    EXPORTED sighandler_t watching_##name(int number, sighandler_t handler) __asm__(#name);                            \
    sighandler_t watching_##name(int number, sighandler_t handler) {                                                   \
        return set_handler(ROUTE_##name, number, handler);                                                             \
    }
SIGNAL_SETTERS(DEFINE_SETTER)

bool adopt_handler(int number) {
    struct {
        sighandler_t handler;
        uint64_t flags, restorer, mask;
    } action = {0};
    if (system_call_6(SYS_rt_sigaction, number, 0, (long)&action, sizeof action.mask, 0, 0))
        return false;
    sighandler_t installed = action.handler;
    action.handler = thunk_for(installed);
    if (action.handler != installed)
        system_call_6(SYS_rt_sigaction, number, (long)&action, 0, sizeof action.mask, 0, 0);
    return (uintptr_t)installed > (uintptr_t)SIG_IGN;
}

void adopt_set_id_handler(void) {
    if (is_glibc() && !has_set_id_thunk)
        has_set_id_thunk = adopt_handler(SIGNAL_SET_ID);
}

// The threads may all be glibc's own, such as a timer's.
struct cleanup before_set_id(struct call *call) {
    (void)call;
    if (!has_set_id_thunk && routes.is_single_threaded && !*routes.is_single_threaded)
        give_up_signal_frames();
    return NO_CLEANUP;
}

// A signal that was waiting has come as the last one's wipe began. Its handler must see the program's own state.
static void take_back_resumption(greg_t *registers, const struct handler_frame *frame) {
    greg_t *borrowed = (greg_t *)registers[REG_RSP];
    uintptr_t start = (uintptr_t)registers[REG_RDI], size = (uintptr_t)registers[REG_RCX];
    // On the same stack, this frame has taken the last one's place, and its wipe will do for both.
    bool was_on_own = start + size == (uintptr_t)borrowed;
    if (was_on_own ? frame->is_switched : frame->must_move)
        zero_bytes((void *)start, size);
    if (registers[REG_RIP] == (greg_t)resume_wiping_backwards)
        registers[REG_EFL] |= DIRECTION_FLAG;
    registers[REG_RAX] = borrowed[0];
    registers[REG_RCX] = borrowed[1];
    registers[REG_RDI] = borrowed[2];
    registers[REG_RIP] = borrowed[3];
    registers[REG_RSP] += RESUME_DEPTH;
    zero_bytes(borrowed, RESUME_DEPTH - RED_ZONE);
}

// A fibre or a goroutine may have no room left, and nothing to say so. That may be why there is a signal stack.
static bool has_room_to_resume(uintptr_t rsp) {
    uintptr_t low = rsp - RESUME_DEPTH;
    return (is_within(&thread.own, low) || is_within(&thread.fibre, low)) && above_protected(low, rsp) == low;
}

void enter_handler(struct handler_frame *frame);
void enter_handler(struct handler_frame *frame) {
    ucontext_t *context = context_of(frame);
    greg_t *registers = context->uc_mcontext.gregs;
    uintptr_t here = (uintptr_t)frame, rsp = (uintptr_t)registers[REG_RSP], low = (uintptr_t)context->uc_stack.ss_sp;
    struct stack alternate = {low, low + context->uc_stack.ss_size};
    bool is_clear_of_alternate = rsp <= low || rsp - RESUME_DEPTH >= alternate.root;
    frame->is_switched = is_within(&alternate, here) && is_clear_of_alternate;
    frame->must_move = !frame->is_switched && rsp - here < LARGEST_KERNEL_FRAME;
    if (registers[REG_RIP] == (greg_t)resume_wiping || registers[REG_RIP] == (greg_t)resume_wiping_backwards)
        take_back_resumption(registers, frame);
    frame->rsp = rsp = (uintptr_t)registers[REG_RSP];
    frame->places = thread.places;
    frame->top = frame->must_move ? rsp - RESUME_DEPTH : 0;
    if (frame->is_switched) {
        thread.signal = alternate;
        frame->top = has_room_to_resume(rsp) ? alternate.root : 0;
    }
    // The flag lets one instruction pass a breakpoint, and that must be the program's.
    if (frame->signal == SIGTRAP && registers[REG_EFL] & RESUME_FLAG)
        frame->top = 0;
    thread.handlers++;
}

// A hardened call finds stacked signals by this number, which is about to be wiped with the kernel's frame. See
// x86_64/wiping/signal_frames.py.
__attribute__((noinline)) static void leave_kernel_s_magic(void) {
    _Alignas(AREA_ALIGNMENT) volatile uint32_t line[AREA_ALIGNMENT / sizeof(uint32_t)];
    line[MAGIC_AT % AREA_ALIGNMENT / sizeof *line] = FP_XSTATE_MAGIC1;
}

// Wipes the frames of a handler that has returned, and gives the address from which its own remain, or 0.
uintptr_t leave_handler(const struct handler_frame *frame);
uintptr_t leave_handler(const struct handler_frame *frame) {
    uintptr_t rest = 0;
    const struct stack *stack = stack_around((uintptr_t)frame);
    struct frame interrupted = interrupted_frame(frame);
    if (frame->is_switched)
        rest = wipe_down_to((uintptr_t)context_of(frame)->uc_stack.ss_sp, EMPTY_PAGES);
    else if (frame->must_move && stack && interrupted.rsp == frame->rsp && is_within(stack, frame->rsp))
        rest = wipe_if_dead(&interrupted, stack);
    thread.handlers -= thread.handlers > 0;
    if (!rest) { // the handler may have copied the interrupted registers
        give_up_signal_frames();
        leave_kernel_s_magic();
    }
    return rest;
}
