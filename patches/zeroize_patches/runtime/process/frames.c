#include "process/frames.h"

#include "process/signals.h"
#include "process/unwind_rules.h"

enum {
    MOST_FILES = 256,
    CACHE_BITS = 12,
    LEAST_FIBRE = 2048,  // no smaller frame can hold a fibre's stack
    PROLOGUE_BYTES = 48, // endbr64, six pushes, a frame pointer, an alignment, and a few moves between them
    CALL = 0xE8,
};

uintptr_t fibre_exit;

// The part of `struct dl_find_object` that is used. It came with glibc 2.35, takes no lock and is safe in a handler.
struct found_file {
    uint64_t flags;
    uintptr_t start, end;
    const void *link_map;
    const uint8_t *index;
    uint64_t reserved[7];
};

// Without that function: the files that the process started with, which are never closed.
static struct code {
    uintptr_t start, end; // of one executable segment
    const uint8_t *index;
} first_files[MOST_FILES];
static size_t first_file_count;
static bool is_loader_lock_unsafe;

static struct code code_of(const struct dl_phdr_info *file, const Elf64_Phdr *segment) {
    const Elf64_Phdr *index = find_segment(file, PT_GNU_EH_FRAME);
    if (!index || segment->p_type != PT_LOAD || !(segment->p_flags & PF_X))
        return (struct code){0, 0, NULL};
    uintptr_t start = file->dlpi_addr + segment->p_vaddr;
    return (struct code){start, start + segment->p_memsz, (const uint8_t *)(file->dlpi_addr + index->p_vaddr)};
}

void note_unwind_tables(const struct dl_phdr_info *file) {
    for (size_t n = 0; n < file->dlpi_phnum && first_file_count < MOST_FILES; n++) {
        first_files[first_file_count] = code_of(file, &file->dlpi_phdr[n]);
        first_file_count += first_files[first_file_count].index != NULL;
    }
}

static void note_fork(void) {
    is_loader_lock_unsafe = true;
}

// glibc leaves the lock of dl_iterate_phdr taken in a child if another thread held it.
void avoid_loader_lock_after_fork(void) {
    int (*at_fork)(void (*)(void), void (*)(void), void (*)(void), void *) = routes.next[ROUTE___register_atfork];
    if (at_fork && !routes.next[ROUTE__dl_find_object])
        at_fork(NULL, NULL, note_fork, NULL);
}

static int find_in_file(struct dl_phdr_info *file, size_t size, void *data) {
    (void)size;
    struct code *wanted = data;
    for (size_t n = 0; n < file->dlpi_phnum; n++) {
        struct code code = code_of(file, &file->dlpi_phdr[n]);
        if (wanted->start >= code.start && wanted->start < code.end) {
            *wanted = code;
            return 1;
        }
    }
    return 0;
}

__attribute__((noinline)) static const uint8_t *find_index(uintptr_t address) {
    int (*find_object)(uintptr_t, struct found_file *) = routes.next[ROUTE__dl_find_object];
    if (find_object) {
        struct found_file found;
        return find_object(address, &found) ? NULL : found.index;
    }
    for (size_t n = 0; n < first_file_count; n++)
        if (address >= first_files[n].start && address < first_files[n].end)
            return first_files[n].index;
    struct code wanted = {address, 0, NULL};
    if (!thread.handlers && !is_loader_lock_unsafe)
        dl_iterate_phdr(find_in_file, &wanted);
    return wanted.index;
}

static int32_t word_at(const uint8_t *code) {
    return (int32_t)((uint32_t)(code[0] | code[1] << 8 | code[2] << 16) | (uint32_t)code[3] << 24);
}

// What a function's first instructions take for its variables, if that is 128 bytes or more; else 0.
static uint32_t reserved_by_prologue(const struct unwind_rule *function) {
    const uint8_t *code = (const uint8_t *)function->function_start;
    for (size_t n = 0; n < PROLOGUE_BYTES && function->function_start + n + 8 <= function->function_end; n++) {
        int32_t bytes = 0;
        if (code[n] == 0x48 && code[n + 1] == 0x81 && code[n + 2] == 0xEC) // sub rsp, N
            bytes = word_at(code + n + 3);
        else if (word_at(code + n) == 0x249C8D4C) // lea r11, [rsp - N], for a loop that probes each page
            bytes = (int32_t)-(uint32_t)word_at(code + n + 4);
        if (bytes > 0)
            return (uint32_t)bytes;
    }
    return 0;
}

// A rule in one word, so that threads and handlers share the cache without a lock.
union step {
    uint64_t word;
    struct {
        uint64_t tag : 47 - CACHE_BITS;
        uint64_t base : 2;
        uint64_t calls_large_frame : 1;
        uint64_t rbp_words : 6; // RBP_UNCHANGED, RBP_LOST, or its depth
        uint64_t size : 20;     // in words from rsp; or FROM_RBP's offset in words, and above that its least frame
    };
};
enum { OFFSET_BITS = 8, LEAST_FRAME_BITS = 12, LEAST_FRAME_UNIT = 512 };
static union step cache[1 << CACHE_BITS];
static bool has_cached;

static bool calls_large_frame(const uint8_t *index, const struct unwind_rule *rule, uintptr_t return_address) {
    const uint8_t *call = (const uint8_t *)return_address - 5;
    if ((uintptr_t)call < rule->function_start || *call != CALL)
        return false;
    uintptr_t target = return_address + (uintptr_t)(intptr_t)word_at(call + 1);
    struct unwind_rule callee = read_unwind_rule(index, target);
    return callee.function_start == target && reserved_by_prologue(&callee) >= LEAST_FIBRE;
}

static union step make_step(const uint8_t *index, uintptr_t address) {
    struct unwind_rule rule = read_unwind_rule(index, address);
    union step step = {0};
    uint32_t words = rule.offset / 8;
    if (rule.base == NO_RULE || rule.offset % 8 || words >> (rule.base == FROM_RBP ? OFFSET_BITS : 20))
        return step;
    // A fibre's first function is often given the start of another function to return to.
    const uint8_t *end = (const uint8_t *)address + 1;
    if ((uintptr_t)end == rule.function_end &&
        (rule.function_end - rule.function_start < 6 || (end[-5] != CALL && end[-6] != 0xFF)))
        return step;
    if (rule.base == FROM_RBP) {
        uint32_t least = reserved_by_prologue(&rule) / LEAST_FRAME_UNIT;
        words |= (least >> LEAST_FRAME_BITS ? (1 << LEAST_FRAME_BITS) - 1 : least) << OFFSET_BITS;
    }
    bool is_rbp_in_reach = rule.rbp_depth % 8 == 0 && rule.rbp_depth != 8 && rule.rbp_depth / 8 < 64;
    step.base = rule.base & 3;
    step.calls_large_frame = calls_large_frame(index, &rule, address + 1);
    step.rbp_words = (is_rbp_in_reach ? rule.rbp_depth / 8 : RBP_LOST) & 63;
    step.size = words & 0xFFFFF;
    return step;
}

__attribute__((noinline)) static union step learn_step(uintptr_t address, union step *place) {
    const uint8_t *index = address >> 47 ? NULL : find_index(address);
    if (!index)
        return (union step){0};
    union step step = make_step(index, address);
    step.tag = address >> CACHE_BITS & ((1UL << (47 - CACHE_BITS)) - 1);
    has_cached = true;
    __atomic_store_n(&place->word, step.word, __ATOMIC_RELAXED);
    return step;
}

static union step step_at(uintptr_t address) {
    union step *place = &cache[(address ^ address >> CACHE_BITS) % (1 << CACHE_BITS)];
    union step step = {__atomic_load_n(&place->word, __ATOMIC_RELAXED)};
    return step.tag == address >> CACHE_BITS ? step : learn_step(address, place);
}

void forget_unwind_rules(void) {
    for (size_t n = 0; has_cached && n < 1 << CACHE_BITS; n++)
        if (__atomic_load_n(&cache[n].word, __ATOMIC_RELAXED))
            __atomic_store_n(&cache[n].word, 0, __ATOMIC_RELAXED);
}

static bool step_out_of_handler(struct frame *frame, uintptr_t limit) {
    const struct handler_frame *handler = (const struct handler_frame *)frame->rsp;
    if (limit - frame->rsp < sizeof *handler + CONTEXT_MASK || !handler->must_move)
        return false;
    *frame = interrupted_frame(handler);
    return frame->rsp > (uintptr_t)handler && frame->rsp < limit;
}

bool step_up(struct frame *frame, uintptr_t limit) {
    if (frame->rip == (uintptr_t)handler_returns_here && !frame->is_interrupted)
        return step_out_of_handler(frame, limit);
    union step step = step_at(frame->rip - !frame->is_interrupted);
    uintptr_t above = frame->rsp + 8 * (uintptr_t)step.size, least = 8;
    if (step.base == FROM_RBP && frame->rbp) {
        above = *frame->rbp + 8 * (uintptr_t)(step.size % (1 << OFFSET_BITS));
        // With less than that, inline assembly has moved rsp into one of the function's own arrays.
        least += (uintptr_t)(step.size >> OFFSET_BITS) * LEAST_FRAME_UNIT;
    } else if (step.base != FROM_RSP) {
        return false;
    }
    if (above < frame->rsp + least || above > limit || above % 8)
        return false;
    // The top of a fibre's array may still hold the return addresses of earlier calls, which would lead a walk into
    // the frame of the array's owner as if that were a small function's.
    if (step.calls_large_frame && !frame->is_interrupted && frame->callee_bytes < LEAST_FIBRE)
        return false;
    const uintptr_t *slot = (const uintptr_t *)above - step.rbp_words;
    if (step.rbp_words != RBP_UNCHANGED) // a function may have popped it, but not beyond the red zone
        frame->rbp = step.rbp_words != RBP_LOST && (uintptr_t)slot >= frame->rsp - RED_ZONE ? slot : NULL;
    // A function that was interrupted may not have made its frame yet.
    frame->callee_bytes = frame->is_interrupted ? UINTPTR_MAX : above - frame->rsp;
    frame->rip = ((const uintptr_t *)above)[-1];
    frame->rsp = above;
    frame->is_interrupted = false;
    return true;
}

bool reaches_root(struct frame *frame, const struct stack *stack) {
    while (frame->rsp != stack->root)
        if (!step_up(frame, stack->root))
            return false;
    return stack != &thread.fibre || frame->rip == fibre_exit;
}
