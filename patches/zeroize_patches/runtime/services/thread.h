// The registers that tell where a thread is.
#pragma once

#include <stdint.h>

static inline uintptr_t thread_pointer(void) {
    uintptr_t thread;
    __asm__("mov %%fs:0, %0" : "=r"(thread));
    return thread;
}

static inline uintptr_t stack_pointer(void) {
    uintptr_t rsp;
    __asm__("mov %%rsp, %0" : "=r"(rsp));
    return rsp;
}
