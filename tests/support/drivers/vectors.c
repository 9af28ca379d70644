#include "vectors.h"

#include "residue.h"

#define R_YMM RESULTS(0, 0, 32, 0, 0)

SCENARIO(ymm) {
    vector8 a = {1, 2, 3, 4, 5, 6, 7, 8};
    vector8 squares = MEASURE(returns_vector8, R_YMM)(a);
    SHOW("%a %a", squares[0], squares[7]);
    vector8 same = MEASURE(same_vector8, R_YMM)(a);
    SHOW("%a %a", same[0], same[7]);
    SHOW("%a", MEASURE(nine_vectors, R_FLOAT)(a, a, a, a, a, a, a, a, squares));
    vector8 sum = MEASURE(recursive_vectors, R_YMM)(100, a, squares);
    SHOW("%a %a", sum[0], sum[7]);
}
