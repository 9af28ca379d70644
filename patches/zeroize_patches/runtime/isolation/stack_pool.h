// The rare paths among a domain's stacks: finding or making one, and dealing with calls that do not come back.
//
// A call that `longjmp` has left looks just like one that waits in a callback. So a suspended call always keeps its
// frames, and only the unused part of its stack is unmapped. Its stack is taken away only when there are very many, it
// is old, and its outer frame has been overwritten.
#pragma once

#include "domain.h"

// Gives the call with this outer frame a stack, or ends the process.
struct cell *pool_find_stack(uintptr_t frame);
void map_idle_stack(void);
// A call that this thread has suspended and not abandoned, or NULL.
struct cell *pool_find_suspended(void);
// Makes a shrunk stack whole again, as its call resumes with this rsp.
void pool_grow_again(struct cell *stack, uintptr_t rsp);
void pool_yield_processor(void);
// Unmaps the idle stacks, for good.
void retire_stacks(void);
bool has_stack_copier(void);
