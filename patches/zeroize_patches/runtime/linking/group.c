// Joins the members of a group that meet in one process. A member that does not join is right and clean by itself.
//
// Each member imports an export of the leader. The loader then keeps the leader for as long as that member, which may
// therefore use its hints. Members that use the same hints tell each other where their code lies. The loader starts
// a library's dependencies first, so a member that joins finds those that it calls.

#include <link.h>

#include "linking.h"
#include "member_slots.h"
#include "system.h"

#pragma weak dl_iterate_phdr

enum { MOST_PEERS = 7, MOST_MEMBERS = 64 };

// A return address lies in a member if `end` minus it is below `size`. An `end` of zero matches none.
struct range {
    volatile uintptr_t end, size;
};

struct member {
    struct registry *registry;
    const struct record *record;
    struct range own, *peers;
    size_t peer_count;
};

struct registry {
    bool is_locked; // musl runs the constructors of different libraries at the same time
    struct member *members[MOST_MEMBERS];
};

extern const struct record group_record;
extern struct range peer_0[MOST_PEERS];
extern char hints[], image_end[];
extern volatile ptrdiff_t to_shared_hints;
struct registry group_registry;
static struct member self;

static void lock(struct registry *registry) {
    while (__atomic_test_and_set(&registry->is_locked, __ATOMIC_ACQUIRE))
        __builtin_ia32_pause();
}

static void unlock(struct registry *registry) {
    __atomic_clear(&registry->is_locked, __ATOMIC_RELEASE);
}

// A thread may have read the place's last `end` just before. So a place is used again only for the same size.
static bool introduce(const struct member *member, const struct member *to) {
    for (struct range *peer = to->peers; member->own.size && peer < to->peers + to->peer_count; peer++)
        if (!peer->end && (!peer->size || peer->size == member->own.size)) {
            peer->size = member->own.size;
            peer->end = member->own.end;
            return true;
        }
    return false;
}

static void forget(const struct member *member, const struct member *in) {
    for (struct range *peer = in->peers; peer < in->peers + in->peer_count; peer++)
        if (peer->end == member->own.end)
            peer->end = 0;
}

static void join(struct registry *registry, size_t size, size_t peer_count) {
    const struct record *callees[MOST_PEERS];
    size_t callee_count = 0;
    self.record = &group_record;
    self.own.end = (uintptr_t)image_end;
    self.own.size = size;
    self.peers = peer_0;
    self.peer_count = peer_count;
    lock(registry);
    for (size_t n = 0; n < MOST_MEMBERS && !self.registry; n++)
        if (!registry->members[n]) {
            registry->members[n] = &self;
            self.registry = registry;
        }
    for (size_t n = 0; n < MOST_MEMBERS && self.registry; n++)
        if (registry->members[n] && registry->members[n] != &self) {
            if (introduce(&self, registry->members[n]) && callee_count < MOST_PEERS)
                callees[callee_count++] = registry->members[n]->record;
            introduce(registry->members[n], &self);
        }
    bind_member_slots(&group_record, callees, callee_count);
    unlock(registry);
}

void leave_group(void) {
    struct registry *registry = self.registry;
    if (!registry)
        return;
    lock(registry);
    for (size_t n = 0; n < MOST_MEMBERS; n++)
        if (registry->members[n] == &self)
            registry->members[n] = NULL;
        else if (registry->members[n]) {
            forget(&self, registry->members[n]);
            forget(registry->members[n], &self);
        }
    self.registry = NULL;
    unlock(registry);
}

void lead_group(size_t size, size_t peer_count) {
    join(&group_registry, size, peer_count);
}

struct search {
    uintptr_t anchor;
    const struct record *leader;
};

static int examine(struct dl_phdr_info *file, size_t size, void *context) {
    (void)size;
    struct search *search = context;
    const struct record *found = NULL;
    bool has_anchor = false;
    for (const Elf64_Phdr *segment = file->dlpi_phdr; segment < file->dlpi_phdr + file->dlpi_phnum; segment++) {
        uintptr_t start = file->dlpi_addr + segment->p_vaddr;
        if (segment->p_type != PT_LOAD)
            continue;
        has_anchor |= search->anchor - start < segment->p_memsz;
        if (segment->p_flags == (PF_R | PF_X) && segment->p_filesz >= sizeof *found)
            found = (const struct record *)start;
    }
    if (has_anchor && found && found->identity[0] == group_record.identity[0] &&
        found->identity[1] == group_record.identity[1])
        search->leader = found;
    return has_anchor;
}

void follow_leader(size_t size, size_t peer_count, const void *anchor) {
    struct search search = {(uintptr_t)anchor, NULL};
    if (anchor && dl_iterate_phdr)
        dl_iterate_phdr(examine, &search);
    if (!search.leader)
        return;
    char *base = base_of_record(search.leader);
    to_shared_hints = base + search.leader->hints - hints;
    join((struct registry *)(base + search.leader->registry), size, peer_count);
}
