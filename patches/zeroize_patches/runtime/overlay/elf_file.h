// The program headers of a file, read from the file.
#pragma once

#include <elf.h>

#include "app/files.h"

struct elf_file {
    struct mapped_file file;
    const Elf64_Ehdr *header;
    const Elf64_Phdr *segments, *segments_end;
};

// It fails unless every segment lies in the file. Whether or not it fails, `unmap_file` must follow.
bool map_elf(const char *path, struct elf_file *elf);
// The first of that type, or NULL.
const Elf64_Phdr *segment_of_type(const struct elf_file *elf, uint32_t type);
