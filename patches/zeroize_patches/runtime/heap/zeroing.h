// The loops of zeroing.S. They hold the data only in registers that they clear.
#pragma once

// Memory is tested and zeroed in pieces of this size. Smaller ones cost more branches, and larger ones more stores.
#define CHUNK 512

#ifndef __ASSEMBLER__
#include <stdbool.h>
#include <stddef.h>

// Of the vector registers, these three change only xmm0.
void zero_bytes(void *start, size_t size);
void copy_bytes(void *to, const void *from, size_t size);
// Its time does not tell where the first such byte is, unless that is in the first word.
bool has_nonzero_byte(const void *start, size_t size);

// Zeroes at least a chunk, and writes only to the chunks that hold something. Gives the lowest of those, or NULL.
void *zero_used_chunks(void *start, size_t size);
#endif
