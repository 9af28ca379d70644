// What x86_64/wiping/known_callers.py uses.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MOST_FILES = 256 }; // caller_specs.py has the same figure

struct known_file {
    uint64_t checksum;
    uint64_t constant_size; // zero if the checksum is that of the build ID
    uint32_t start;         // the address of its first byte, before it is loaded
    uint32_t dso_handle;    // from there; zero for a program, or if it has none
    uint16_t is_program;
    uint16_t same_as, support; // other rows: the one that describes this file, and one that must be loaded too
    uint16_t unused;
};

// For each row, where its file starts. Zero unless that is loaded, and so is the row's support.
extern uintptr_t caller_places[MOST_FILES];

void find_known_callers(const struct known_file *rows, size_t count);
