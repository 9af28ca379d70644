// The loops of zeroing.S. They hold the data only in registers that they clear.
#pragma once

#include <stdbool.h>
#include <stddef.h>

void zero_bytes(void *start, size_t size);
void copy_bytes(void *to, const void *from, size_t size);
// Its time does not tell where the first such byte is, unless that is in the first word.
bool has_nonzero_byte(const void *start, size_t size);
