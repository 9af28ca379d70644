// A private copy of libgcc's unwinder has no symbols. But its copies pass contexts to each other, so the layout of one
// is part of its ABI, and a context can be told from any other by what it says of the stack.
#include <stddef.h>

#include "unwinders.h"

enum { COLUMNS = 18, RAX = 0, RDX = 1 };
// The frame of _Unwind_RaiseException takes less than 1 KiB.
enum { LARGEST_FRAME = 2048 };

struct context {
    uintptr_t *saved_at[COLUMNS];
    const uintptr_t *callers_stack; // the canonical frame address of the frame below
    uintptr_t return_address;
    const uint8_t *data;
    uintptr_t text_base, data_base, function;
    uintptr_t flags, version, arguments_size;
    char is_value[COLUMNS];
};
_Static_assert(sizeof(struct context) == 240, "as in every libgcc for x86-64 since GCC 4.2");

// The bit above it marks the frame of a signal.
static const uintptr_t EXTENDED = (uintptr_t)1 << 62;

static bool looks_like_one(const struct context *context) {
    return (context->flags & (2 * EXTENDED - 1)) == EXTENDED && !context->version && context->saved_at[RAX] &&
           context->saved_at[RDX] && !context->is_value[RAX] && !context->is_value[RDX];
}

// The function by which the unwinder was entered has two contexts side by side. One walks the stack. The other stays as
// it was made, for that function's own frame, and so holds the function's address.
static bool is_of_entry(const struct context *first, uintptr_t caller) {
    uintptr_t top = (uintptr_t)first->callers_stack;
    if (!looks_like_one(first) || top - (uintptr_t)(first + 1) >= LARGEST_FRAME || top % sizeof(uintptr_t))
        return false;
    bool saves_here = first->saved_at[RAX] >= (const uintptr_t *)(first + 1) && (uintptr_t)first->saved_at[RAX] < top;
    bool is_near = first->function - caller + WIDEST_UNWINDER < 2 * (uintptr_t)WIDEST_UNWINDER;
    return saves_here && is_near && first->callers_stack[-1] == first->return_address;
}

bool read_as_libgcc(struct passed_frame *frame, uintptr_t caller) {
    const struct context *context = frame->context;
    if (!looks_like_one(context))
        return false;
    const struct context *first = is_of_entry(context - 1, caller) ? context - 1 : context + 1;
    if (!is_of_entry(first, caller))
        return false;
    frame->start = context->function;
    frame->return_address = context->return_address;
    frame->data = context->data;
    // Whichever it is, entering it again goes on from there: _Unwind_RaiseException finds the same handler once more,
    // and _Unwind_ForcedUnwind gets back its arguments from the private words.
    frame->resume = first->function;
    return true;
}

void land_as_libgcc(const struct passed_frame *frame, uintptr_t pad, uintptr_t exception) {
    struct context *context = frame->context;
    context->return_address = pad;
    *context->saved_at[RAX] = exception;
    *context->saved_at[RDX] = frame->resume;
}
