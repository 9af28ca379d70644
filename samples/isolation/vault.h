#pragma once
#include <stddef.h>

enum { BY_MALLOC, BY_CALLOC, BY_REALLOC, BY_MEMALIGN, BY_NEW, BY_ALIGNED_NEW, BY_POINTER, BY_STRDUP, BY_MMAP, WAYS };

#ifdef __cplusplus
extern "C" {
#endif
void *make_key(int way, size_t size);
long use_key(const void *key, size_t size);
long holds_nothing(const void *block, size_t size);
void drop(void *block);
void keep_until_exit(void);
char *describe(const void *key);
long stays(const void *key);
long grows_a_string(void);
long in_a_thread(const void *key);
long churns(unsigned seed, long rounds);
#ifdef __cplusplus
}
#endif
