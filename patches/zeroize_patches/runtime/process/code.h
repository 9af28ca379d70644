// Finds the unwind rule for an address in any file, in a signal's handler too.
#pragma once

#include "unwind_rules/unwind_rules.h"

#include <stdbool.h>

// Its `function_end` is 0 if no function is known there.
struct unwind_rule rule_at(uintptr_t address);
// A number that is the same for all the code of one file, or 0.
uintptr_t file_of(uintptr_t address);
// Whether a file that was opened later would not be found now, because the loader cannot be asked.
bool is_lookup_limited(void);

void note_unwind_tables(void); // of the files that the process starts with
void avoid_loader_lock_after_fork(void);
