// What x86_64/wiping/leaving.py calls before the library waits or leaves.
#pragma once

#include <stdint.h>

// A frame, as it is at a call. The return address lies just below `rsp`.
struct place {
    uintptr_t rsp, rbp;
};

// The lowest address that a call may have used, or 0 if that stack must be left alone, and how deep that is.
struct used_stack {
    uintptr_t floor, depth;
};

// Of the call that is running at `place`.
struct used_stack stack_of_call(const struct place *place);

// The same before a longjmp to `buffer`, which may leave a coroutine behind.
struct used_stack stack_before_longjmp(const struct place *place, const uintptr_t *buffer);

// The same, and it moves `place` up past the frames that end with it, and counts them out.
struct used_stack leave_frames(struct place *place, const uintptr_t *buffer);
