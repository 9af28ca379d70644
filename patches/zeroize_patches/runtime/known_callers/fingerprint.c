#include "fingerprint.h"

#include <stdbool.h>

enum { SHORTEST_BUILD_ID = 8, GNU = 0x554E47 }; // the owner's name, read as a number
static const uint64_t MULTIPLIER = 0x9E3779B97F4A7C15;
typedef uint64_t unaligned_word __attribute__((aligned(1), may_alias));

// Each word is mixed with its place, so the sum does not depend on the order in which they are added.
static uint64_t checksum(const uint8_t *bytes, uint64_t size, uint64_t place) {
    uint64_t sum = 0;
    for (uint64_t at = 0; at < size; at += sizeof sum) {
        uint64_t word = 0;
        if (size - at >= sizeof word)
            word = *(const unaligned_word *)(bytes + at);
        else
            for (uint64_t n = size; n > at; n--)
                word = word << 8 | bytes[n - 1];
        word = (word + (place + at + 1) * MULTIPLIER) * MULTIPLIER;
        sum += (word ^ word >> 32) * MULTIPLIER;
    }
    return sum;
}

static bool is_readable(const struct dl_phdr_info *file, const Elf64_Phdr *part) {
    for (const Elf64_Phdr *load = file->dlpi_phdr; load < file->dlpi_phdr + file->dlpi_phnum; load++)
        if (load->p_type == PT_LOAD && load->p_flags & PF_R && part->p_vaddr >= load->p_vaddr &&
            part->p_vaddr + part->p_filesz <= load->p_vaddr + load->p_filesz)
            return true;
    return false;
}

static uint64_t in_notes(const uint8_t *notes, uint64_t size, uint64_t alignment) {
    for (uint64_t at = 0; at + sizeof(Elf64_Nhdr) <= size;) {
        const Elf64_Nhdr *note = (const Elf64_Nhdr *)(notes + at);
        uint64_t content = (at + sizeof *note + note->n_namesz + alignment - 1) & -alignment;
        if (content + note->n_descsz > size)
            break;
        if (note->n_type == NT_GNU_BUILD_ID && note->n_namesz == sizeof(uint32_t) &&
            *(const uint32_t *)(note + 1) == GNU)
            return note->n_descsz < SHORTEST_BUILD_ID ? 0 : checksum(notes + content, note->n_descsz, 0);
        at = (content + note->n_descsz + alignment - 1) & -alignment;
    }
    return 0;
}

uint64_t build_id_checksum(const struct dl_phdr_info *file) {
    uint64_t found = 0;
    for (const Elf64_Phdr *each = file->dlpi_phdr; !found && each < file->dlpi_phdr + file->dlpi_phnum; each++)
        if (each->p_type == PT_NOTE && is_readable(file, each))
            found = in_notes((const uint8_t *)(file->dlpi_addr + each->p_vaddr), each->p_filesz,
                             each->p_align == 8 ? 8 : 4);
    return found;
}

static bool is_constant(const Elf64_Phdr *segment) {
    return segment->p_type == PT_LOAD && (segment->p_flags & (PF_R | PF_W)) == PF_R;
}

uint64_t constant_size(const struct dl_phdr_info *file) {
    uint64_t size = 0;
    for (const Elf64_Phdr *each = file->dlpi_phdr; each < file->dlpi_phdr + file->dlpi_phnum; each++)
        size += is_constant(each) ? each->p_filesz : 0;
    return size;
}

uint64_t constant_checksum(const struct dl_phdr_info *file) {
    uint64_t sum = 0;
    for (const Elf64_Phdr *each = file->dlpi_phdr; each < file->dlpi_phdr + file->dlpi_phnum; each++) {
        uint64_t skipped = each->p_offset ? 0 : sizeof(Elf64_Ehdr),
                 start = each->p_vaddr + skipped; // `strip` changes it
        if (is_constant(each) && each->p_filesz > skipped)
            sum += checksum((const uint8_t *)(file->dlpi_addr + start), each->p_filesz - skipped, start);
    }
    return sum;
}
