#include "rust.h"

#include "residue.h"

SCENARIO(calls) {
    SHOW("%lu", MEASURE(rust_mix, R_WORD)(1, 2, 3, 4, 5, 6, 7, 8));
    struct halves product = MEASURE(rust_multiply, R_PAIR)(-3, -5);
    SHOW("%lx %lx", product.low, product.high);
    SHOW("%lu", MEASURE(rust_large_frame, R_WORD)(1));
    SHOW("%lu", MEASURE(rust_dynamic, R_WORD)(500));
    SHOW("%lu", MEASURE(rust_catches_panic, R_WORD)(1));
    SHOW("%lu", MEASURE(rust_catches_panic, R_WORD)(7));
}
