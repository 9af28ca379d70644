// Reads machine code, to check a frame that the unwind tables describe. Nothing is decoded: bytes that only look like
// an instruction make a check pass, or find a smaller frame, and so never refuse a true chain of calls.
#pragma once

#include "process/unwind_rules.h"

#include <stdbool.h>

// False if the call before `return_address` cannot have led to the function that holds `callee`.
bool may_have_called(const struct unwind_rule *caller, uintptr_t return_address, uintptr_t callee);
// What a function's first instructions take for its variables, if that is 128 bytes or more; else 0.
uint32_t reserved_by_prologue(const struct unwind_rule *function);
