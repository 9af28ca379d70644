#include "start.h"

#include "memory.h"

const char **arguments_before(const char **environment) {
    const char **end = environment - 1, **first = end;
    while ((uintptr_t)first[-1] != (uintptr_t)(end - first)) // no argument lies at so low an address
        first--;
    return first;
}

uintptr_t *auxiliary_entry(const char **environment, uintptr_t type) {
    for (uintptr_t *pair = (uintptr_t *)(environment + list_length(environment) + 1); pair[0]; pair += 2)
        if (pair[0] == type)
            return pair + 1;
    return NULL;
}

uintptr_t auxiliary_value(const char **environment, uintptr_t type) {
    const uintptr_t *entry = auxiliary_entry(environment, type);
    return entry ? *entry : 0;
}
