// Tells a loaded file from every other. known_callers.py computes the same from the file on disk.
#pragma once

#include <link.h>
#include <stdint.h>

// Zero if the file has no build ID.
uint64_t build_id_checksum(const struct dl_phdr_info *file);
// Of the segments that cannot be written, which hold the code and name the imports.
uint64_t constant_size(const struct dl_phdr_info *file);
uint64_t constant_checksum(const struct dl_phdr_info *file);
