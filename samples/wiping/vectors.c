#include "vectors.h"

#include "secret.h"

vector8 returns_vector8(vector8 a) { LEAK(64); return a * a; }

vector8 same_vector8(vector8 a) {
    volatile unsigned long leaked[4];
    secret_to_memory(leaked, 4);
    return a;
}

float nine_vectors(vector8 a, vector8 b, vector8 c, vector8 d, vector8 e, vector8 f, vector8 g, vector8 h, vector8 i) {
    LEAK(64);
    vector8 sum = a + b + c + d + e + f + g + h + i * i;
    return sum[0] + 3 * sum[7];
}

vector8 recursive_vectors(long levels, vector8 a, vector8 b) {
    LEAK(64);
    return levels ? recursive_vectors(levels - 1, b, a) + a : b;
}
