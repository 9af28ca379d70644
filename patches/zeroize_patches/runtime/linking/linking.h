// What x86_64/linking.py calls as a library loads and unloads. Its tables hold offsets from the library's base.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct own_slot {
    uint32_t slot, trampoline, function;
};

void bind_own_slots(char *base, const struct own_slot *rows, size_t count, size_t read_only, size_t read_only_size);

// `size` is that of the code whose calls the other members need not wipe after.
void lead_group(size_t size, size_t peer_count);
void follow_leader(size_t size, size_t peer_count, const void *anchor);
void leave_group(void);
extern struct registry group_registry;
