#include "landing.h"

#include "unwinders.h"

enum { INSTALL_CONTEXT = 7, CONTINUE_UNWIND = 8 };
// Language-specific data starts with an empty table in the C++ format; see cfi.py.
enum { NO_CALL_SITES = 4 };

struct row {
    uint32_t return_address;
    int32_t pad;
} __attribute__((packed));

extern const char unwind_tracked[] __attribute__((visibility("hidden")));

// A table holds two lists of offsets from the function's start, each ended by zero. The first has the return addresses
// of tracked frames, in 16 bits. The second has pairs: another return address, and its pad.
static uintptr_t find_pad(const struct passed_frame *frame, const uint8_t *table) {
    uintptr_t offset = frame->return_address - frame->start;
    for (; table[0] || table[1]; table += 2)
        if (offset == (uintptr_t)(table[0] | table[1] << 8))
            return (uintptr_t)unwind_tracked;
    for (const struct row *row = (const struct row *)(table + 2); row->return_address; row++)
        if (offset == row->return_address)
            return frame->start + (uintptr_t)(intptr_t)row->pad;
    return 0;
}

int land_exception(uintptr_t caller, uintptr_t exception, void *context, const uint8_t *table) {
    struct passed_frame frame;
    frame.context = context;
    bool is_imported = read_by_imports(&frame, caller);
    bool is_direct = !is_imported && read_as_libgcc(&frame, caller);
    // Last, since it takes the loader's lock. The unwinders that are left take that lock themselves, for each frame.
    if (!is_imported && !is_direct && !read_by_exports(&frame, caller))
        return CONTINUE_UNWIND;
    uintptr_t pad = find_pad(&frame, table ? table : frame.data + NO_CALL_SITES);
    if (!pad)
        return CONTINUE_UNWIND;
    if (is_direct)
        land_as_libgcc(&frame, pad, exception);
    else
        land_by_functions(&frame, pad, exception);
    return INSTALL_CONTEXT;
}
