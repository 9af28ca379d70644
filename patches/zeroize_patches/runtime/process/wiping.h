// The routines of wiping.S.
#pragma once

#include <stdint.h>

// Zeroes the stack below the caller's frame, and writes to no page that is empty. It stops after `empty_pages` of those
// in a row, or at `floor`. It gives the address where it would have stopped with no floor.
intptr_t wipe_stack_below(uintptr_t floor, uint32_t empty_pages);
// Makes the kernel extend the first thread's stack. Before Linux 4.20 it does so only near rsp.
void extend_stack(uintptr_t address);
void clear_vector_registers(void);
// Only a longjmp leads here. See `struct landing`.
void land_and_wipe(void);

static inline uintptr_t stack_pointer(void) {
    uintptr_t rsp;
    __asm__ volatile("mov %%rsp, %0" : "=r"(rsp));
    return rsp;
}
