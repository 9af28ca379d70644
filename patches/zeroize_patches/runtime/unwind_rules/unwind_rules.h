// Reads, from a file's unwind tables, how to get from a function's frame to its caller's.
#pragma once

#include <stdint.h>

enum frame_base { NO_RULE, FROM_RSP, FROM_RBP };
enum { RBP_UNCHANGED = 0, RBP_LOST = 1 };

// Only the rules that compilers give ordinary functions. Any other is NO_RULE.
struct unwind_rule {
    enum frame_base base;
    uint32_t offset;    // from the base to the canonical frame address (CFA), which is just above the return address
    uint32_t rbp_depth; // how far below the CFA the caller's rbp is, or one of the two values above
    uintptr_t function_start, function_end;
};

// `index` is the file's .eh_frame_hdr.
struct unwind_rule read_unwind_rule(const uint8_t *index, uintptr_t address);
