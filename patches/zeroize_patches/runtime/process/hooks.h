// What runs between the program's call of an export and the real function. See exports.h and stubs.S.
#pragma once

#include "process/routes.h"

enum { REGISTER_ARGUMENTS = 6 };

// What the stub has put on the stack. A hook may change the arguments and the target.
struct call {
    uintptr_t arguments[REGISTER_ARGUMENTS];
    void *target;
    uintptr_t others_saved[5], rbp, return_address;
};

// What the stub does once the hook has returned.
struct cleanup {
    uintptr_t stack_from; // it zeroes the hook's own frames from here up, unless this is 0
    bool clears_registers;
};
#define NO_CLEANUP ((struct cleanup){0, false})

typedef struct cleanup hook(struct call *call);
#define DECLARE_HOOK(name, count, function) hook function;
HOOKED(DECLARE_HOOK)
