// What a member of a group tells the others. It lies at the start of the added code, and counts from the file's base.
#pragma once

#include <stdint.h>

// An export that another member may call past its trampoline, if that member has reserved this much stack.
struct offer {
    uint32_t trampoline, function, reserve;
};

// A slot for another member's export, and the least that a call through it reserves.
struct member_slot {
    uint32_t slot, reserve;
};

struct record {
    uint64_t identity[2];
    uint32_t self, hints, registry;
    uint32_t offers, offers_end; // in the order of their trampolines
    uint32_t slots, slots_end;
    uint32_t read_only, read_only_end; // the pages of those slots that the loader has protected
};

static inline char *base_of_record(const struct record *record) {
    return (char *)record - record->self;
}
