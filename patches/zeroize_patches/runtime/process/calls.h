// Reads machine code, to check a frame that the unwind tables describe. Nothing is decoded: bytes that only look like
// an instruction make a check pass, or find a smaller frame, and so never refuse a true chain of calls.
#pragma once

#include "unwind_rules/unwind_rules.h"

#include <stdbool.h>

// False if the call before `return_address` cannot have led to the function that holds `callee`.
bool may_have_called(const struct unwind_rule *caller, uintptr_t return_address, uintptr_t callee);
// What a function's first instructions take for its variables, as far as that shows.
uint32_t reserved_by_prologue(const struct unwind_rule *function);
// Whether `word`, which lies `depth` bytes below those variables, shows that the function which holds `address` has
// its real rsp there.
bool is_own_return_address(uintptr_t address, uintptr_t word, uintptr_t depth);
