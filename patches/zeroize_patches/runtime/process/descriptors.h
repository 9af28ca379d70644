// The sockets that the program has made, and made nonblocking, as its calls showed them. A call on one cannot wait.
//
// No other descriptor is ever taken to be nonblocking, since a process that shares a pipe or a terminal may change
// that.
#pragma once

#include "process/hooks.h"

// For a call of `syscall`.
void note_descriptor_syscall(long number, const uintptr_t *arguments);
