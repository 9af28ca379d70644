// Reads and steers the frame that an unwinder is passing, whichever unwinder that is.
//
// A process may hold several: libgcc's, LLVM's, libunwind's, and private copies of any. None can read another's
// context.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// In each of the three, the code that calls a personality routine lies between two of these.
#define EACH_FUNCTION(F)                                                                                               \
    F(GetIP) F(GetRegionStart) F(GetLanguageSpecificData) F(SetIP) F(SetGR) F(Resume) F(RaiseException)

#define NUMBER(name) UNWIND_##name,
enum { EACH_FUNCTION(NUMBER) UNWIND_FUNCTIONS };
#undef NUMBER

// They span 22 KiB in libgcc and less in the others. Functions that lie further apart may be in different files.
enum { WIDEST_UNWINDER = 1 << 16 };

struct passed_frame {
    void *context;
    uintptr_t start, return_address;
    const uint8_t *data; // the function's language-specific data
    // Lets the exception go on. It takes the exception, and then the exception's two private words.
    uintptr_t resume;
    uintptr_t functions[UNWIND_FUNCTIONS];
};

// Each fills in `frame`, whose context is set, if it knows the unwinder that has the code at `caller`.
bool read_by_imports(struct passed_frame *frame, uintptr_t caller);
bool read_as_libgcc(struct passed_frame *frame, uintptr_t caller);
bool read_by_exports(struct passed_frame *frame, uintptr_t caller);

// These make the frame go on at `pad`, with the exception in rax and `resume` in rdx.
void land_by_functions(const struct passed_frame *frame, uintptr_t pad, uintptr_t exception);
void land_as_libgcc(const struct passed_frame *frame, uintptr_t pad, uintptr_t exception);
