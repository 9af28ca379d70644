// What the probes keep. x86_64/audit/layout.py describes it for the assembly and for the command.
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "system.h"

enum {
    PAINT = 0xA5,
    BLOCK = 64,
    MAP_BLOCKS = 4096,
    EDGE = 1024,
    WORD = 4,
    MOST_SECRETS = 8,
    MOST_WORDS = 64,
    SNAPSHOT_BYTES = 2320,
};
#define PAINTED (UINT64_MAX / UINT8_MAX * PAINT)

typedef _Atomic uint64_t Counter;
// Of a stack, which may hold anything anywhere.
typedef uint32_t __attribute__((aligned(1), may_alias)) Word;
typedef uint64_t __attribute__((aligned(1), may_alias)) Wide;

struct secret {
    uint64_t length, word_count;
    uint32_t words[MOST_WORDS];
    uint8_t bytes[MOST_WORDS * WORD];
};

// The head of the file that all processes share. A row for each entry point follows.
struct tally {
    Counter loads, enabled_state;
    uint64_t secret_count;
    alignas(BLOCK) struct secret secrets[MOST_SECRETS];
};

// What one entry point left of one secret.
struct find {
    Counter words, depth;
    uint32_t is_whole;
    _Atomic uint8_t registers[76]; // a bit for each word of a snapshot
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding)
struct row {
    Counter calls, returned, dirty_calls, nested, foreign, too_deep, depth, stack_bytes;
    uint64_t window;
    alignas(BLOCK) _Atomic uint8_t map[MAP_BLOCKS / 8];
    _Atomic uint8_t left[SNAPSHOT_BYTES / 8]; // a bit for each byte of a snapshot
    alignas(8) uint8_t judged[SNAPSHOT_BYTES / 8];
    alignas(BLOCK) struct find finds[MOST_SECRETS];
};

// The probes' own stack lies below this, and the saved stack above.
struct thread {
    struct thread *next;
    uintptr_t pointer;
    long id;
    volatile uintptr_t low, high; // of its stack; zero where the C library does not tell them
    uintptr_t slot, is_busy, row;
    size_t length; // of the painted stack
    uint64_t signal_mask;
    alignas(128) uint8_t before[SNAPSHOT_BYTES];
    alignas(128) uint8_t after[SNAPSHOT_BYTES];
    alignas(1024) uint8_t xsave[7168];
    uint8_t saved_stack[];
};

// Of one copy. probes.py writes them.
struct settings {
    size_t tally_size, saved_bytes, guarded_count;
    struct pages {
        size_t offset, size, protection; // from `file_start`, and without PROT_EXEC
    } guarded[];
};

#pragma GCC visibility push(hidden)
extern const struct settings audit_settings;
extern const char tally_path[], file_start[];
#pragma GCC visibility pop
