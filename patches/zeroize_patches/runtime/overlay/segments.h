// Maps the segments of a file as the kernel does. `base` is what is added to each address of the file.
#pragma once

#include "elf_file.h"

// Whether the code in memory is what the file has.
bool has_code_of(const struct elf_file *elf, uintptr_t base);
// The end of the last page that the file takes.
uintptr_t end_of(const struct elf_file *elf, uintptr_t base);
// The loadable segment that holds this address of the file, or NULL.
const Elf64_Phdr *segment_at(const struct elf_file *elf, uintptr_t address);
// Maps those that have all of these flags, over whatever is there.
bool map_segments(const struct elf_file *elf, uintptr_t base, uint32_t flags);
// Writes to a segment of the mapped file, and leaves its protection as it was.
bool write_to_segment(const struct elf_file *elf, uintptr_t base, uintptr_t address, const void *bytes, size_t size);
