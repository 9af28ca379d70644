// Gets a protection key without being killed for asking.
#pragma once

enum { NO_KEY = 0, KEY_FILTERED = -1 };

// Gives a key that is shut, NO_KEY, or KEY_FILTERED if a seccomp filter stands in the way.
int allocate_key(void);
