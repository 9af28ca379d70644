// The descriptors that the program has made nonblocking, as its calls showed them.
//
// This can be wrong, as another process or a `syscall` instruction may have changed one. So a read still wipes.
#pragma once

#include "process/hooks.h"

bool is_nonblocking(uintptr_t descriptor);
// For a call of `syscall`.
void note_descriptor_syscall(long number);
