// The thread-local variables of the program and its libraries, which glibc keeps with an ended thread's stack.
#pragma once

#include <stddef.h>

// Learns where the variables are, before the first thread is made.
void find_thread_locals(void);
// Gives the calling thread's variables their first values again, but for those that the C library still needs.
void reset_thread_locals(void);
// What `run` takes from the top of a thread's stack, in whole pages.
size_t added_to_stacks(void);
// By how much an alignment can put glibc's record of a thread further than a page from the top of the stack.
size_t extra_tls_alignment(void);
