// Finds the unwind rule for an address in any file, in a signal's handler too.
#pragma once

#include "process/unwind_rules.h"
#include "symbols/symbols.h"

// Its `function_end` is 0 if no function is known there.
struct unwind_rule rule_at(uintptr_t address);
// Whether the last answer for an address may change, because the loader could not be asked.
bool is_lookup_limited(void);

void note_unwind_tables(const struct dl_phdr_info *file); // of each file that the process starts with
void avoid_loader_lock_after_fork(void);
