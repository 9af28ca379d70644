#include "lazy.h"

#include "residue.h"

SCENARIO(libc) { SHOW("%ld", MEASURE(binds_libc, R_WORD)()); }
SCENARIO(own_export) { SHOW("%ld", MEASURE(binds_own_export, R_WORD)(1)); }
SCENARIO(dependency) { SHOW("%ld", MEASURE(binds_in_dependency, R_WORD)(1)); }
SCENARIO(deep_dependency) { SHOW("%ld", MEASURE(uses_deep_dependency, R_WORD)(1)); }
SCENARIO(call) { SHOW("%ld", MEASURE(calls_variadic, R_WORD)(1)); }
SCENARIO(frameless_call) { SHOW("%ld", MEASURE(variadic_calls_variadic, R_WORD)(1, 5L)); }
SCENARIO(jump) { SHOW("%ld", MEASURE(jumps_to_variadic, R_WORD)(1)); }
