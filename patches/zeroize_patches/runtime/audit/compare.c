#include "compare.h"

enum { WIDE = sizeof(Wide) };

static void raise_to(Counter *counter, uint64_t value) {
    uint64_t seen = *counter;
    while (seen < value && !atomic_compare_exchange_weak(counter, &seen, value))
        continue;
}

static void set_bit(_Atomic uint8_t *bits, size_t number) {
    bits[number / 8] |= (uint8_t)(1U << number % 8);
}

// Gives whether a byte that counts is neither zero nor what it was.
static bool compare_registers(struct row *row, const struct thread *thread) {
    bool is_dirty = false;
    for (size_t start = 0; start < SNAPSHOT_BYTES; start += WIDE) {
        Wide after = *(const Wide *)&thread->after[start];
        if (!after || after == *(const Wide *)&thread->before[start])
            continue;
        uint8_t left = 0;
        for (size_t at = start; at < start + WIDE; at++)
            left |= (uint8_t)((thread->after[at] && thread->after[at] != thread->before[at]) << at % WIDE);
        row->left[start / WIDE] |= left;
        is_dirty |= (left & row->judged[start / WIDE]) != 0;
    }
    return is_dirty;
}

static bool is_all_paint(const uint8_t *block) {
    uint64_t differences = 0;
    for (size_t at = 0; at < BLOCK; at += WIDE)
        differences |= *(const Wide *)&block[at] ^ PAINTED;
    return !differences;
}

// Gives the depth of the deepest residue, or zero if there is none.
static size_t compare_stack(struct row *row, const uint8_t *top, size_t length) {
    size_t bytes = 0;
    size_t deepest_change = sizeof(void *);
    size_t deepest_residue = 0;
    for (size_t block = 0; block < length / BLOCK; block++) {
        if (is_all_paint(top - (block + 1) * BLOCK))
            continue;
        for (size_t depth = block * BLOCK + 1; depth <= (block + 1) * BLOCK; depth++) {
            uint8_t byte = *(top - depth);
            if (byte != PAINT)
                deepest_change = depth;
            if (byte != PAINT && byte) {
                deepest_residue = depth;
                bytes++;
            }
        }
        if (deepest_residue > block * BLOCK)
            set_bit(row->map, block < MAP_BLOCKS ? block : MAP_BLOCKS - 1);
    }
    raise_to(&row->stack_bytes, bytes);
    raise_to(&row->depth, deepest_change);
    if (deepest_change + EDGE > length)
        row->too_deep++;
    return deepest_residue;
}

// A bit for each word of the secret that this one equals, in either byte order.
static uint64_t match(const struct secret *secret, uint32_t word) {
    uint64_t matches = 0;
    if (word && word != (uint32_t)PAINTED)
        for (size_t number = 0; number < secret->word_count; number++)
            if (secret->words[number] == word || secret->words[number] == __builtin_bswap32(word))
                matches |= UINT64_C(1) << number;
    return matches;
}

static uint64_t find_in_registers(struct find *find, const struct secret *secret, const struct thread *thread) {
    const Word *before = (const Word *)thread->before;
    const Word *after = (const Word *)thread->after;
    uint64_t seen = 0;
    for (size_t number = 0; number < SNAPSHOT_BYTES / WORD; number++) {
        uint64_t matches = after[number] == before[number] ? 0 : match(secret, after[number]);
        if (matches)
            set_bit(find->registers, number);
        seen |= matches;
    }
    return seen;
}

static bool starts_with(const uint8_t *bytes, const struct secret *secret) {
    size_t same = 0;
    while (same < secret->length && bytes[same] == secret->bytes[same])
        same++;
    return same == secret->length;
}

static uint64_t find_on_stack(struct find *find, const struct secret *secret, const uint8_t *top, size_t depth) {
    uint64_t seen = 0;
    for (; depth >= WORD; depth--) {
        uint64_t matches = match(secret, *(const Word *)(top - depth));
        if (!matches)
            continue;
        seen |= matches;
        raise_to(&find->depth, depth);
        if (secret->length <= depth && starts_with(top - depth, secret))
            find->is_whole = true;
    }
    return seen;
}

void compare(const struct tally *shared, struct row *row, const struct thread *thread, uint8_t *top) {
    ((Wide *)top)[-1] = PAINTED; // the return address is the caller's own doing
    bool is_dirty = compare_registers(row, thread);
    size_t depth = compare_stack(row, top, thread->length);
    is_dirty |= depth > 0;
    if (depth + WORD - 1 <= thread->length) // a word may start with bytes that are zero
        depth += WORD - 1;
    for (size_t number = 0; number < shared->secret_count; number++) {
        const struct secret *secret = &shared->secrets[number];
        struct find *find = &row->finds[number];
        uint64_t seen = find_in_registers(find, secret, thread) | find_on_stack(find, secret, top, depth);
        raise_to(&find->words, (uint64_t)__builtin_popcountll(seen));
        is_dirty |= seen != 0;
    }
    if (is_dirty)
        row->dirty_calls++;
    row->returned++;
}

void put_back_stack(const struct thread *thread, uint8_t *top, size_t left_out) {
    uint8_t *stack = top - thread->length;
    for (size_t start = 0; start + left_out < thread->length; start += WIDE) {
        if (*(Wide *)&stack[start] == PAINTED) {
            *(Wide *)&stack[start] = *(const Wide *)&thread->saved_stack[start];
            continue;
        }
        for (size_t at = start; at < start + WIDE; at++)
            if (stack[at] == PAINT)
                stack[at] = thread->saved_stack[at];
    }
}
