// What heap/blocks.c asks of code inside a hardened file. Only the library that `run` preloads sees pages protected.
#include "heap/blocks.h"

bool zeroize_rewrite_is_protected_page(uintptr_t address);
#pragma weak zeroize_rewrite_is_protected_page

bool is_protected_page(uintptr_t address) {
    return zeroize_rewrite_is_protected_page && zeroize_rewrite_is_protected_page(address);
}

void forget_pages(uintptr_t start, size_t size) {
    (void)start, (void)size;
}
