// Leads a member's calls to the other members past their trampolines, so that they cost what they do in the stock file.

#include "member_slots.h"

#include "system.h"

static const struct offer *offer_for(const struct record *callee, const char *trampoline) {
    const char *base = base_of_record(callee);
    const struct offer *offers = (const struct offer *)(base + callee->offers);
    for (size_t low = 0, high = (callee->offers_end - callee->offers) / sizeof *offers; low < high;) {
        size_t middle = (low + high) / 2;
        if (base + offers[middle].trampoline == trampoline)
            return &offers[middle];
        if (base + offers[middle].trampoline < trampoline)
            low = middle + 1;
        else
            high = middle;
    }
    return NULL;
}

// A slot that holds anything else is interposed, not bound yet, or leads to a newer function that needs more. It stays.
void bind_member_slots(const struct record *caller, const struct record *const *callees, size_t count) {
    char *base = base_of_record(caller);
    long pages = (long)(base + caller->read_only), size = caller->read_only_end - caller->read_only;
    if (!count || (size && system_call(SYS_mprotect, pages, size, PROT_READ | PROT_WRITE)))
        return;
    const struct member_slot *end = (const struct member_slot *)(base + caller->slots_end);
    for (const struct member_slot *row = (const struct member_slot *)(base + caller->slots); row < end; row++) {
        char *volatile *slot = (char *volatile *)(base + row->slot);
        for (size_t n = 0; n < count; n++) {
            const struct offer *offer = offer_for(callees[n], *slot);
            if (offer && offer->reserve <= row->reserve)
                *slot = base_of_record(callees[n]) + offer->function;
        }
    }
    if (size)
        system_call(SYS_mprotect, pages, size, PROT_READ);
}
