// Gets a protection key without being killed for asking.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { NO_KEY = 0, KEY_FILTERED = -1 };

// Gives a key that is shut, NO_KEY, or KEY_FILTERED if a seccomp filter stands in the way.
int allocate_key(void);
// Whether new pages can be put under the domain's key without the process being killed for it.
bool may_ask_for_key(void);
void free_key(uint32_t key);
