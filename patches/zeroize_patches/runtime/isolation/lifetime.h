// Sets a domain up as the file loads, and takes it down as the file is closed.
#pragma once

// For a file with no protected heap.
void start_own_domain(void);
// At dlclose, or at exit, when other threads may still be making calls.
void end_isolation(void);

// The two steps of the start: only the founder of a domain takes the first.
void found_domain(void);
void check_key(void);
// Maps a stack now, so that a program can install a seccomp filter and then make its calls one at a time.
void prepare_first_call(void);
