// The functions that take a block, and what each does with it. Files of every release find a hook by its place here.
#pragma once

#define EACH_DEALLOCATOR(X)                                                                                            \
    X(free, FREE)                                                                                                      \
    X(free_sized, FREE)                                                                                                \
    X(free_aligned_sized, FREE)                                                                                        \
    X(realloc, RESIZE)                                                                                                 \
    X(reallocarray, RESIZE_ARRAY)                                                                                      \
    X(_ZdlPv, FREE)                                                                                                    \
    X(_ZdlPvSt11align_val_t, FREE)                                                                                     \
    X(_ZdaPv, FREE)                                                                                                    \
    X(_ZdaPvSt11align_val_t, FREE)                                                                                     \
    X(_ZdlPvRKSt9nothrow_t, FREE)                                                                                      \
    X(_ZdlPvSt11align_val_tRKSt9nothrow_t, FREE)                                                                       \
    X(_ZdaPvRKSt9nothrow_t, FREE)                                                                                      \
    X(_ZdaPvSt11align_val_tRKSt9nothrow_t, FREE)                                                                       \
    X(_ZdlPvm, FREE)                                                                                                   \
    X(_ZdlPvmSt11align_val_t, FREE)                                                                                    \
    X(_ZdaPvm, FREE)                                                                                                   \
    X(_ZdaPvmSt11align_val_t, FREE)
#define EACH_HOOKED(X) EACH_DEALLOCATOR(X) X(malloc_usable_size, MEASURE)

#define HOOK_BYTES 64
