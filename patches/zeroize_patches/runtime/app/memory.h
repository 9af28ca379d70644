// Memory and new strings, for use before the program starts. Nothing is freed.
#pragma once

#include <stddef.h>

// Gives zeroed memory, or ends the process.
void *allocate(size_t size);
char *first_bytes(const char *text, size_t length);
char *join(const char *const *parts);
const char *decimal(size_t number);

// The arguments as a list that ends in NULL.
#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})
#define JOIN(...) join(LIST(__VA_ARGS__))

size_t list_length(const char *const *list);
const char **concatenate(const char *const *first, const char *const *second);
