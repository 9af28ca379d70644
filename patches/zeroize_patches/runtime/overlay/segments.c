#include "segments.h"

#include "app/bytes.h"
#include "system.h"

static uintptr_t page_start(uintptr_t address) {
    return address / PAGE * PAGE;
}

static uintptr_t page_end(uintptr_t address) {
    return page_start(address + PAGE - 1);
}

static long protection(const Elf64_Phdr *segment) {
    uint32_t flags = segment->p_flags;
    return (flags & PF_R ? PROT_READ : 0) | (flags & PF_W ? PROT_WRITE : 0) | (flags & PF_X ? PROT_EXEC : 0);
}

static bool is_load_with(const Elf64_Phdr *segment, uint32_t flags) {
    return segment->p_type == PT_LOAD && (segment->p_flags & flags) == flags;
}

bool has_code_of(const struct elf_file *elf, uintptr_t base) {
    for (const Elf64_Phdr *each = elf->segments; each < elf->segments_end; each++)
        if (is_load_with(each, PF_X | PF_R) &&
            !bytes_equal((const void *)(base + each->p_vaddr), elf->file.bytes + each->p_offset, each->p_filesz))
            return false;
    return true;
}

uintptr_t end_of(const struct elf_file *elf, uintptr_t base) {
    uintptr_t end = 0;
    for (const Elf64_Phdr *each = elf->segments; each < elf->segments_end; each++)
        if (each->p_type == PT_LOAD && each->p_vaddr + each->p_memsz > end)
            end = each->p_vaddr + each->p_memsz;
    return page_end(base + end);
}

const Elf64_Phdr *segment_at(const struct elf_file *elf, uintptr_t address) {
    for (const Elf64_Phdr *each = elf->segments; each < elf->segments_end; each++)
        if (each->p_type == PT_LOAD && address - each->p_vaddr < each->p_filesz)
            return each;
    return NULL;
}

static bool map_range(uintptr_t start, uintptr_t end, long protection, long file, size_t offset) {
    long flags = MAP_PRIVATE | MAP_FIXED | (file < 0 ? MAP_ANONYMOUS : 0);
    return start >= end ||
           system_call_6(SYS_mmap, (long)start, (long)(end - start), protection, flags, file, (long)offset) >= 0;
}

static bool map_segment(const Elf64_Phdr *segment, uintptr_t base, long file) {
    uintptr_t start = base + segment->p_vaddr, filled = start + segment->p_filesz;
    uintptr_t first_blank = segment->p_filesz ? page_end(filled) : page_start(start);
    if (!map_range(page_start(start), first_blank, protection(segment), file, page_start(segment->p_offset)))
        return false;
    if (segment->p_memsz > segment->p_filesz && segment->p_flags & PF_W)
        for (uintptr_t at = filled; at < first_blank; at++) // glibc's loader counts on zeros to the end of the page
            *(char *)at = 0;
    return map_range(first_blank, page_end(start + segment->p_memsz), protection(segment), -1, 0);
}

bool map_segments(const struct elf_file *elf, uintptr_t base, uint32_t flags) {
    for (const Elf64_Phdr *each = elf->segments; each < elf->segments_end; each++)
        if (is_load_with(each, flags) && !map_segment(each, base, elf->file.descriptor))
            return false;
    return true;
}

bool write_to_segment(const struct elf_file *elf, uintptr_t base, uintptr_t address, const void *bytes, size_t size) {
    const Elf64_Phdr *segment = segment_at(elf, address);
    long start = (long)page_start(base + address), length = (long)page_end(base + address + size) - start;
    if (!segment || system_call(SYS_mprotect, start, length, PROT_READ | PROT_WRITE))
        return false;
    for (size_t at = 0; at < size; at++)
        ((uint8_t *)(base + address))[at] = ((const uint8_t *)bytes)[at];
    return !system_call(SYS_mprotect, start, length, protection(segment));
}
