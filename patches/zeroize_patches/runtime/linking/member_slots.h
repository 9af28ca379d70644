#pragma once

#include <stddef.h>

#include "record.h"

// The callees must treat the caller's calls as inside.
void bind_member_slots(const struct record *caller, const struct record *const *callees, size_t count);
