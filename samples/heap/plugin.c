/* A module that a program opens. */
#include <stdlib.h>

#include "secret.h"

static __thread unsigned long generator[16];

int call_back(int (*function)(void)) { return function() + 1; }
void use_variable(void) { secret_to_memory(generator, 16); }

void free_secret(void) {
    void *block = malloc(512), *neighbour = malloc(512);
    secret_to_memory(block, 64);
    free(realloc(block, 2000)), free(neighbour);
}

__attribute__((constructor)) static void early(void) {
    if (getenv("FREE_AT_LOAD")) free_secret();
}
