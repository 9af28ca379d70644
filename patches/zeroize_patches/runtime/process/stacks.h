// The stacks that a thread is known to have, and the wiping of their dead parts.
#pragma once

#include "process/frames.h"

enum {
    // A wipe ends after this many empty pages in a row, so it passes an unused buffer of 64 KiB.
    EMPTY_PAGES = 17,
    // A walk is tried only with this much room below rsp. It takes about half, with the loader's part.
    LEAST_ROOM = 2048,
};

void start_first_stack(void);
// The stack whose bounds hold the address with room to spare: the thread's last fibre, its own, or NULL.
const struct stack *stack_around(uintptr_t address);
// The fibre that the thread has switched to and was not seen to leave, if it so holds the address; or NULL.
const struct stack *current_fibre_around(uintptr_t address);
// Tells of a longjmp that may lead to another stack, or leave frames that live on.
void note_unknown_jump(uintptr_t from, uintptr_t to);
// Wipes the stack below the caller if the frames from `frame` up show that nothing there is live. Gives the address
// from which this function's own frames remain, or 0.
uintptr_t wipe_if_dead(struct frame *frame, const struct stack *stack);
// The same for a stack that needs no proof.
uintptr_t wipe_down_to(uintptr_t low, uint32_t empty_pages);
// Whether coroutines that switch by longjmp may have frames below rsp on the thread's own stack.
bool may_have_frames_below(void);
