// Joins a process to the tally, and learns where each of its threads has its stack.
// What runs on the caller's stack keeps its frame small, since the probe cannot judge the bytes that it covers.
#pragma once

#include "layout.h"

enum { COMPONENTS = 8 };
// These are set by `attach`: the tally, XCR0, and where each component lies in an XSAVE area.
extern struct tally *tally;
extern uint64_t enabled_state, component_offsets[COMPONENTS];

// Gives NULL if the tally cannot be reached. Threads may race here: each maps the same file.
struct tally *attach(void);
struct thread *find_thread(void);
// True once for each thread, whose stack must then be measured. A later one may have the same pointer as an ended one.
bool is_new_thread(struct thread *thread);
// It calls the C library, so it needs the probes' own stack, and the vector registers saved.
void measure_stack(struct thread *thread);
// Whether all that lies between `top` and the end of the thread's stack is dead.
bool is_own_stack(const struct thread *thread, const Wide *top);
// Zeroed memory for what a watched call needs to return. It is never given back.
void *allocate_slot(void);
