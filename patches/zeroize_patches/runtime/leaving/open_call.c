// Finds the frames of the running call by their unwind rules. Unlike a hint, they cannot be those of another call.
#include "leaving/open_call.h"

#include <stdbool.h>
#include <stddef.h>

#include "leaving/steps.h"

enum {
    MOST_PEERS = 7,
    SAVED_RSP = 6,           // words of a jmp_buf, in glibc and musl
    LARGEST_FRAME = 1 << 28, // a rule that gives more is wrong
    LEAST_GAP = 1024,        // that a coroutine leaves on the stack for the one that started it
    OWN_STACK = 640,         // for this C and the assembly around it
    OFF_TRIPWIRE = 32,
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

// Fails outside the library and its group, and wherever the way up is not plain.
static bool step_up(struct walk *walk) {
    struct place *place = &walk->place;
    uintptr_t back = ((const uintptr_t *)place->rsp)[-1];
    const struct frame_table *table = table_for(back);
    if (!table)
        return false;
    uint32_t offset = (uint32_t)(back - base_of(table));
    walk->is_tracked = offset >= table->tracked && offset < table->tracked_end;
    struct step step = walk->is_tracked ? (struct step){RBP_FRAME, 0} : find_step(table, offset);
    uintptr_t above = (step.rule & BY_RBP ? place->rbp : place->rsp) + (step.rule >> OFFSET_SHIFT);
    if (above - place->rsp - 1 >= LARGEST_FRAME || step.facts & IS_LOST)
        return false;
    uint32_t depth = step.facts >> DEPTH_SHIFT;
    walk->may_resume = step.facts & MAY_RESUME;
    if (walk->is_tracked)
        walk->floor = floor_of_frame(place->rbp);
    else
        walk->floor = depth ? (step.facts & BELOW_RSP ? place->rsp : above) - depth : 0;
    if (step.rule & RBP_DEPTH)
        place->rbp = *(const uintptr_t *)(above - (step.rule & RBP_DEPTH));
    place->rsp = above;
    return true;
}

// A floor on another stack does no harm: the walk only goes up, so that stack and its floors lie above this one.
struct used_stack stack_of_call(const struct place *place) {
    uintptr_t floor = (uintptr_t)place - OWN_STACK;
    size_t floors = 0;
    struct walk walk = {.place = *place};
    while (step_up(&walk)) {
        floors += walk.floor != 0;
        if (walk.floor && walk.floor < floor)
            floor = walk.floor;
    }
    if (*has_coroutines_below())
        return (struct used_stack){0};
    // The lowest tripwire knows nothing of a signal that came before it was armed.
    return (struct used_stack){floors > 1 ? floor - OFF_TRIPWIRE : floor, walk.place.rsp - floor};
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

struct used_stack leave_frames(struct place *place, const uintptr_t *buffer) {
    if (suspends_coroutine(place, buffer))
        *has_coroutines_below() = true;
    struct used_stack used = stack_of_call(place);
    if (!used.floor)
        return used;
    struct place first = first_to_live_on(place, buffer);
    for (struct walk walk = {.place = *place}; walk.place.rsp < first.rsp;) {
        uintptr_t frame = walk.place.rbp;
        step_up(&walk);
        if (walk.is_tracked)
            count_frame_out(frame);
    }
    *place = first;
    return used;
}
