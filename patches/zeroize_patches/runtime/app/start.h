// What the kernel leaves on the stack: the number of arguments, the arguments, the environment, the auxiliary vector.
//
// Each function takes that environment, and not a copy of it.
#pragma once

#include <stdint.h>

const char **arguments_before(const char **environment);
// NULL if the vector has no such entry.
uintptr_t *auxiliary_entry(const char **environment, uintptr_t type);
// Zero if the vector has no such entry.
uintptr_t auxiliary_value(const char **environment, uintptr_t type);
