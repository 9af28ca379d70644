#pragma once
#include <stddef.h>

long hold(void (*during)(const void *));
long hold_with(long a, long b, long c, long d, long e, void (*during)(const void *), long g, long h);
unsigned char *derive(unsigned char *out, size_t size, void (*during)(const void *));
void free_secret(size_t size);
int resize_secret(size_t size, size_t new_size);
