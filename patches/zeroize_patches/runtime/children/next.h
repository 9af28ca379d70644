// What the loader has after this module.
#pragma once

#include "symbols/symbols.h"

// The definition that this module hides, or NULL.
void *find_next(const char *name, enum version version);
const char *own_module_path(void);
