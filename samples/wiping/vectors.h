/* 256-bit arguments and results. Build with -mavx: a target attribute does not change how clang passes them. */
#pragma once

typedef float vector8 __attribute__((vector_size(32)));

vector8 returns_vector8(vector8 a);
vector8 same_vector8(vector8 a);
float nine_vectors(vector8 a, vector8 b, vector8 c, vector8 d, vector8 e, vector8 f, vector8 g, vector8 h, vector8 i);
vector8 recursive_vectors(long levels, vector8 a, vector8 b);
