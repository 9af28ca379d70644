// The part of the preloaded library that sees to it that a child is covered whatever environment it is given.
#pragma once

#include "additions.h"
#include "system.h"

// Each is empty until the constructor has filled it, and stays so if the module does not lie in a folder.
extern struct settings settings;
extern struct additions additions;
extern char **environ __attribute__((weak));

// Reads the settings. `environment` is what the process was started with.
void set_up(const char **environment);
// Whether the child's loader will find the modules. After a change of root or user it may not, and would complain.
bool can_load_modules(void);

// Calls `use` with that many bytes, which are on the stack unless they are many, or with NULL if there are none to
// have.
void with_room(size_t size, void (*use)(void *room, void *context), void *context);

// The definitions that this module hides. After fork it is too late to look for them, as that takes a lock.
void find_next_starters(void);
void find_next_shell_callers(void);
