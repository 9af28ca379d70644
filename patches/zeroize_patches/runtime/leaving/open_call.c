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
// What a group has seen of coroutines that live below their starter's frames, on its stack.
enum __attribute__((packed)) coroutines { NONE_SEEN = 0, NOTED_IN_FRAMES = 1, ANYWHERE = 3 };

// In assembly. `frame` is the rbp of a tracked frame, whose floor is 0 if its stack must be left alone.
uintptr_t floor_of_frame(uintptr_t frame, uintptr_t rsp);
void count_frame_out(uintptr_t frame);
void note_coroutine(uintptr_t frame);
volatile enum coroutines *coroutines(void);

struct walk {
    struct place place;
    // Of the frame that was last passed.
    uintptr_t floor;   // 0 if a frame further up answers for it
    uintptr_t tracked; // its rbp, if it is a tracked frame
    uint32_t facts;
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
    bool is_tracked = offset >= table->tracked && offset < table->tracked_end;
    struct step step = is_tracked ? (struct step){RBP_FRAME, 0} : find_step(table, offset);
    uintptr_t above = (step.rule & BY_RBP ? place->rbp : place->rsp) + (step.rule >> OFFSET_SHIFT);
    if (above - place->rsp - 1 >= LARGEST_FRAME || step.facts & IS_LOST)
        return false;
    uint32_t depth = step.facts >> DEPTH_SHIFT;
    walk->facts = step.facts;
    walk->tracked = is_tracked ? place->rbp : 0;
    if (is_tracked)
        walk->floor = floor_of_frame(place->rbp, place->rsp);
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
    while (step_up(&walk) && (walk.floor || !walk.tracked)) {
        floors += walk.floor != 0;
        if (walk.floor && walk.floor < floor)
            floor = walk.floor;
    }
    enum coroutines seen = *coroutines();
    if (seen == ANYWHERE || (seen == NOTED_IN_FRAMES && !walk.floor))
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
    for (struct walk walk = {.place = first}; step_up(&walk) && !(walk.facts & MAY_RESUME); first = walk.place)
        if ((uintptr_t)buffer - first.rsp < walk.place.rsp - first.rsp) // longjmp has yet to read it
            break;
    return leads_between(buffer, place->rsp, first.rsp) ? *place : first; // a fibre's stack may be a local array
}

// Looks for `if (!setjmp(mine)) longjmp(yours, 1)`, with room for yours to go on above mine in the same call. The note
// goes in that call's own frame, so it lasts as long as the coroutine can.
static void note_if_suspending(const struct place *place, const uintptr_t *buffer) {
    uintptr_t gap_end = 0;
    struct walk walk = {.place = *place};
    while (step_up(&walk))
        if (!gap_end && walk.facts & MAY_SUSPEND)
            gap_end = walk.place.rsp + LEAST_GAP;
    if (!gap_end || !leads_between(buffer, gap_end, walk.place.rsp))
        return;
    if (!walk.tracked) {
        *coroutines() = ANYWHERE;
    } else if (walk.floor) { // or else it has its note, or is not believed anyway
        note_coroutine(walk.tracked);
        __atomic_fetch_or((volatile uint8_t *)coroutines(), NOTED_IN_FRAMES, __ATOMIC_RELAXED);
    }
}

struct used_stack stack_before_longjmp(const struct place *place, const uintptr_t *buffer) {
    note_if_suspending(place, buffer);
    return stack_of_call(place);
}

struct used_stack leave_frames(struct place *place, const uintptr_t *buffer) {
    struct used_stack used = stack_before_longjmp(place, buffer);
    if (!used.floor)
        return used;
    struct place first = first_to_live_on(place, buffer);
    for (struct walk walk = {.place = *place}; walk.place.rsp < first.rsp;) {
        step_up(&walk);
        if (walk.tracked)
            count_frame_out(walk.tracked);
    }
    *place = first;
    return used;
}
