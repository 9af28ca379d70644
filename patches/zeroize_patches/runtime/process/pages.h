// The pages that the program has made unwritable, as its calls showed them, so that a wipe need not ask the kernel.
// There is no lock, since collectors protect pages in signal handlers.
#pragma once

#include "system.h"

static inline uintptr_t page_below(uintptr_t address) {
    return address / PAGE * PAGE;
}

static inline uintptr_t page_above(uintptr_t address) {
    return page_below(address + PAGE - 1);
}

void set_protected(uintptr_t start, size_t size, bool is_protected);
// The lowest address, from `low` up, between which and `high` no page is protected.
uintptr_t above_protected(uintptr_t low, uintptr_t high);
