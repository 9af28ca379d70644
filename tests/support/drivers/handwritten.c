#include "handwritten.h"

#include <dlfcn.h>

#include "residue.h"

SCENARIO(frames) {
    SHOW("%ld", MEASURE(untyped, R_WORD)(1, 2, 3, 4, 5, 6, 70));
    SHOW("%ld", MEASURE(rsp_in_register, R_WORD)(1));
    SHOW("%ld", MEASURE(rsp_on_stack, R_WORD)(1));
    SHOW("%ld", MEASURE(red_zone, R_WORD)(1));
    SHOW("%ld", MEASURE(probed_frame, R_WORD)(1));
    SHOW("%ld", MEASURE(stepping_frame, R_WORD)(200));
    SHOW("%ld", MEASURE(falls_through, R_WORD)(1));
    SHOW("%ld", MEASURE(fallen_into, R_WORD)(1));
}

SCENARIO(data_in_text) {
    for (long n = 0; n < 3; n++) SHOW("%lx", MEASURE(reads_text, R_WORD)(n));
    const unsigned long *table = dlsym(RTLD_DEFAULT, "table_in_text");
    for (int n = 0; n < 4; n++) SHOW("%lx", table[n]);
}

SCENARIO(narrow_results) {
    SHOW("%d", MEASURE(dirty_char, R_INT)(-5));
    SHOW("%d", MEASURE(dirty_short, R_INT)(0x8005));
    SHOW("%d", MEASURE(dirty_int, R_INT)(5));
    SHOW("%a", MEASURE(dirty_float, R_FLOAT)(.5f));
}

SCENARIO(flags) {
    for (long n = 0; n < 3; n++) MEASURE(compares, R_VOID)(n, 1);
}
