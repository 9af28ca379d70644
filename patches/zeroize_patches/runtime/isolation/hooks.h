// Lets any code in the process free a protected block.
//
// The C++ library frees a string that the file's inlined code allocated, and a caller frees a handle that it never
// looked into. So every loaded file's slots for `free` and its kin are led to hooks, which pass any other block
// straight on. The hooks are those of the file that founded the domain.
#pragma once

#include "domain.h"

// To this file's own domain, whose `redirect` then leads a file's slots to them.
void offer_hooks(void);
void *run_hook(void *block, size_t second, size_t third, unsigned number);
// The founder has hooked this file too, if both were loaded at once.
void unhook_own_slots(void);
