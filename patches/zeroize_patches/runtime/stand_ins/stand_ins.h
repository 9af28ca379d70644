// What the added assembly calls. Each deallocator NAME has a `stand_in_NAME`.
#pragma once

#include <stddef.h>

// One of these runs as the file loads. The first is for a file with no stand-in that must measure a C++ block.
void start_c_heap(void);
void start_heap(void);

void stand_in_free(void *block);
void *stand_in_realloc(void *block, size_t size);
void *stand_in_reallocarray(void *block, size_t count, size_t size);
