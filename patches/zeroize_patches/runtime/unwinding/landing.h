// The work of the personality routine in x86_64/wiping/exceptions.py, once an exception is really leaving a frame.
#pragma once

#include <stdint.h>

// `caller` is the personality routine's return address. Without `table`, the frame's own data holds it.
int land_exception(uintptr_t caller, uintptr_t exception, void *context, const uint8_t *table);
