#include "elf_file.h"

#include "app/bytes.h"

static bool holds(const struct mapped_file *file, size_t offset, size_t size) {
    return offset <= file->size && size <= file->size - offset;
}

bool map_elf(const char *path, struct elf_file *elf) {
    const struct mapped_file *file = &elf->file;
    if (!map_file(path, &elf->file) || file->size < sizeof *elf->header || !bytes_equal(file->bytes, ELFMAG, SELFMAG))
        return false;
    elf->header = (const Elf64_Ehdr *)file->bytes;
    if (!holds(file, elf->header->e_phoff, elf->header->e_phnum * sizeof(Elf64_Phdr)))
        return false;
    elf->segments = (const Elf64_Phdr *)(file->bytes + elf->header->e_phoff);
    elf->segments_end = elf->segments + elf->header->e_phnum;
    for (const Elf64_Phdr *each = elf->segments; each < elf->segments_end; each++)
        if (each->p_filesz && !holds(file, each->p_offset, each->p_filesz))
            return false;
    return true;
}

const Elf64_Phdr *segment_of_type(const struct elf_file *elf, uint32_t type) {
    for (const Elf64_Phdr *each = elf->segments; each < elf->segments_end; each++)
        if (each->p_type == type)
            return each;
    return NULL;
}
