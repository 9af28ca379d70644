// Keeps the library's own code non-executable unless a call is open, so that any other entry into it faults.
#pragma once

#include "layout.h"

// Gives the thread's signal mask.
uint64_t open_code(void);
void shut_code(void);
// For a call whose end may not be seen, so that the code stays open for good.
void open_unwatched(void);
void shut_unwatched(void);
