#pragma once

#include <stdbool.h>

bool changes_mappings(long number);
// Stands in for `syscall` with such a number.
long mapping_syscall(long number, long first, long second, long third, long fourth, long fifth, long sixth);
