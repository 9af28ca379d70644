// Finds the frames of the running call by its unwind tables. Unlike a hint, they cannot be those of another call.
#include "leaving/open_call.h"

#include <stdbool.h>
#include <stddef.h>

#include "unwind_rules/unwind_rules.h"

enum {
    MOST_PEERS = 7,
    SAVED_RSP = 6,           // words of a jmp_buf, in glibc and musl
    LARGEST_FRAME = 1 << 28, // a rule that gives more is wrong
    LEAST_GAP = 1024,        // that a coroutine leaves on the stack for the one that started it
    OWN_STACK = 640,         // for this C and the assembly around it
    OFF_TRIPWIRE = 32,
};
// A row's flags. Its depth is above them.
enum { BELOW_RSP = 1, MAY_RESUME = 2, IS_LOST = 4, FLAG_BITS = 3 };

// What is known of a function, by its first address, or of a fixed frame, by the last byte of its call.
struct row {
    uint32_t address, facts;
};

// The last bytes of a file's added code. The offsets count from the file's lowest address.
struct frame_table {
    uint32_t self, end, unwind_index, tracked, tracked_end, rows, rows_end;
};

struct range {
    volatile uintptr_t end, size;
};

extern const struct frame_table frame_table;
extern struct range peer_0[MOST_PEERS];
// In assembly. The first two take the rbp of a tracked frame.
uintptr_t floor_of_frame(uintptr_t frame);
void count_frame_out(uintptr_t frame);
volatile bool *has_coroutines_below(void);

struct walk {
    struct place place;
    uintptr_t floor; // of the frame that was last passed, or 0 if a frame further up answers for it
    bool is_tracked, may_resume;
};

static uintptr_t base_of(const struct frame_table *table) {
    return (uintptr_t)table - table->self;
}

static const struct frame_table *table_for(uintptr_t address) {
    if (address - base_of(&frame_table) < frame_table.end)
        return &frame_table;
    for (const struct range *peer = peer_0; peer < peer_0 + MOST_PEERS; peer++) {
        uintptr_t end = peer->end;
        if (end && end - address < peer->size)
            return (const struct frame_table *)end - 1;
    }
    return NULL;
}

static uint32_t facts_at(const struct frame_table *table, uintptr_t address) {
    const struct row *rows = (const struct row *)(base_of(table) + table->rows);
    size_t low = 0, high = (table->rows_end - table->rows) / sizeof *rows;
    for (address -= base_of(table); low < high;) {
        size_t middle = (low + high) / 2;
        if (rows[middle].address == address)
            return rows[middle].facts;
        if (rows[middle].address < address)
            low = middle + 1;
        else
            high = middle;
    }
    return 0;
}

// Fails outside the library and its group, and wherever the way up is not plain.
static bool step_up(struct walk *walk) {
    struct place *place = &walk->place;
    uintptr_t back = ((const uintptr_t *)place->rsp)[-1];
    const struct frame_table *table = table_for(back);
    if (!table)
        return false;
    struct unwind_rule rule = read_unwind_rule((const uint8_t *)(base_of(table) + table->unwind_index), back - 1);
    uintptr_t above = (rule.base == FROM_RBP ? place->rbp : place->rsp) + rule.offset;
    if (rule.base == NO_RULE || rule.rbp_depth == RBP_LOST || above - place->rsp - 1 >= LARGEST_FRAME)
        return false;
    uint32_t facts = facts_at(table, back - 1) | facts_at(table, rule.function_start), depth = facts >> FLAG_BITS;
    if (facts & IS_LOST)
        return false;
    walk->is_tracked = back - base_of(table) - table->tracked < table->tracked_end - table->tracked;
    walk->may_resume = facts & MAY_RESUME;
    if (walk->is_tracked)
        walk->floor = floor_of_frame(place->rbp);
    else
        walk->floor = depth ? (facts & BELOW_RSP ? place->rsp : above) - depth : 0;
    if (rule.rbp_depth != RBP_UNCHANGED)
        place->rbp = *(const uintptr_t *)(above - rule.rbp_depth);
    place->rsp = above;
    return true;
}

// A floor on another stack does no harm: the walk only goes up, so that stack and its floors lie above this one.
uintptr_t floor_of_call(const struct place *place) {
    uintptr_t floor = (uintptr_t)place - OWN_STACK;
    size_t floors = 0;
    for (struct walk walk = {.place = *place}; step_up(&walk);) {
        floors += walk.floor != 0;
        if (walk.floor && walk.floor < floor)
            floor = walk.floor;
    }
    if (*has_coroutines_below())
        return 0;
    // The lowest tripwire knows nothing of a signal that came before it was armed.
    return floors > 1 ? floor - OFF_TRIPWIRE : floor;
}

// glibc hides a saved rsp, and musl does not. Under each the other reading is no address near this stack.
static bool leads_between(const uintptr_t *buffer, uintptr_t low, uintptr_t high) {
    uintptr_t guard, saved = buffer[SAVED_RSP];
    __asm__("mov %%fs:0x30, %0" : "=r"(guard));
    uintptr_t unmangled = (saved >> 17 | saved << 47) ^ guard;
    return (saved >= low && saved < high) || (unmangled >= low && unmangled < high);
}

// Only a function that saves its place can be resumed, and then its callers live on too.
static struct place first_to_live_on(const struct place *place, const uintptr_t *buffer) {
    struct place first = *place;
    for (struct walk walk = {.place = first}; step_up(&walk) && !walk.may_resume; first = walk.place)
        if ((uintptr_t)buffer - first.rsp < walk.place.rsp - first.rsp) // longjmp has yet to read it
            break;
    return leads_between(buffer, place->rsp, first.rsp) ? *place : first; // a fibre's stack may be a local array
}

// Whether this is `if (!setjmp(mine)) longjmp(yours, 1)`, with room for yours to go on above mine in the same call.
static bool suspends_coroutine(const struct place *place, const uintptr_t *buffer) {
    struct walk walk = {.place = *place};
    if (!step_up(&walk) || !walk.may_resume)
        return false;
    while (step_up(&walk)) {
    }
    return leads_between(buffer, place->rsp + LEAST_GAP, walk.place.rsp);
}

uintptr_t leave_frames(struct place *place, const uintptr_t *buffer) {
    if (suspends_coroutine(place, buffer))
        *has_coroutines_below() = true;
    uintptr_t floor = floor_of_call(place);
    if (!floor)
        return 0;
    struct place first = first_to_live_on(place, buffer);
    for (struct walk walk = {.place = *place}; walk.place.rsp < first.rsp;) {
        uintptr_t frame = walk.place.rbp;
        step_up(&walk);
        if (walk.is_tracked)
            count_frame_out(frame);
    }
    *place = first;
    return floor;
}
