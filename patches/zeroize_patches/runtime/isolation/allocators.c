// The stand-ins for malloc and its kin, which use the protected heap in a call that protects its blocks.
// Outside such a call, and with arguments that it would refuse, each is the usual function.
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "heap/zeroing.h"
#include "protected_heap.h"
#include "regions.h"
#include "services/messages.h"

#pragma weak calloc
#pragma weak posix_memalign
#pragma weak strdup
#pragma weak strndup
#pragma weak mmap
#pragma weak mmap64

// A size that makes the usual allocator fail in its own way, by an exception too.
#define REFUSED ((size_t)PTRDIFF_MAX + 1 - PAGE)

static bool is_alignment(size_t alignment) {
    return !(alignment & (alignment - 1));
}

// `size` and `alignment` name the arguments that hold them. A third argument can only be a std::nothrow_t.
#define ALLOCATOR(name, size, alignment)                                                                               \
    void *usual_##name(size_t, size_t, size_t) __asm__(#name) __attribute__((weak));                                   \
    void *protecting_##name(size_t first, size_t second, size_t third);                                                \
    void *protecting_##name(size_t first, size_t second, size_t third) {                                               \
        if (is_protecting() && is_alignment(alignment)) {                                                              \
            void *block = allocate_protected(size, alignment);                                                         \
            if (block)                                                                                                 \
                return block;                                                                                          \
            (size) = REFUSED;                                                                                          \
        }                                                                                                              \
        return usual_##name(first, second, third);                                                                     \
    }

#define OPERATOR_NEW(name)                                                                                             \
    ALLOCATOR(name, first, 0)                                                                                          \
    ALLOCATOR(name##RKSt9nothrow_t, first, 0)                                                                          \
    ALLOCATOR(name##St11align_val_t, first, second)                                                                    \
    ALLOCATOR(name##St11align_val_tRKSt9nothrow_t, first, second)

ALLOCATOR(malloc, first, 0)
ALLOCATOR(aligned_alloc, second, first)
ALLOCATOR(memalign, second, first)
OPERATOR_NEW(_Znwm)
OPERATOR_NEW(_Znam)

__typeof__(calloc) protecting_calloc;
__typeof__(posix_memalign) protecting_posix_memalign;
__typeof__(strdup) protecting_strdup;
__typeof__(strndup) protecting_strndup;
__typeof__(mmap) protecting_mmap, protecting_mmap64;

void *protecting_calloc(size_t count, size_t size) {
    if (!is_protecting())
        return calloc(count, size);
    return __builtin_mul_overflow(count, size, &size) ? no_memory() : allocate_or_fail(size);
}

int protecting_posix_memalign(void **result, size_t alignment, size_t size) {
    if (!is_protecting() || !is_alignment(alignment) || alignment < sizeof(void *))
        return posix_memalign(result, alignment, size);
    void *block = allocate_protected(size, alignment);
    if (!block)
        return ENOMEM;
    *result = block;
    return 0;
}

static char *duplicate(const char *text, size_t most) {
    size_t length = 0;
    while (length < most && text[length])
        length++;
    char *copy = allocate_or_fail(length + 1);
    if (copy)
        copy_bytes(copy, text, length);
    return copy;
}

char *protecting_strdup(const char *text) {
    return is_protecting() ? duplicate(text, SIZE_MAX) : strdup(text);
}

char *protecting_strndup(const char *text, size_t most) {
    return is_protecting() ? duplicate(text, most) : strndup(text, most);
}

// Private memory that is no stack gets the key, and keeps it when its access changes.
static void *protect_mapping(void *start, size_t size, int access, int flags) {
    int kind = flags & (MAP_TYPE | MAP_FIXED | MAP_ANONYMOUS | MAP_GROWSDOWN | MAP_STACK);
    if (start != MAP_FAILED && kind == (MAP_PRIVATE | MAP_ANONYMOUS) && is_protecting() &&
        !protect((uintptr_t)start, size, access))
        DIE("a new mapping cannot be put under the protection key");
    return start;
}

void *protecting_mmap(void *hint, size_t size, int access, int flags, int file, off_t offset) {
    return protect_mapping(mmap(hint, size, access, flags, file, offset), size, access, flags);
}

void *protecting_mmap64(void *hint, size_t size, int access, int flags, int file, off_t offset) {
    return protect_mapping(mmap64(hint, size, access, flags, file, offset), size, access, flags);
}
