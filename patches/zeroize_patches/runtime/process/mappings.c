// Learns which pages are protected from the calls that the program makes anyway.
#include "process/mappings.h"

#include "process/pages.h"
#include "process/routes.h"

#include <stdarg.h>

enum { GUARD_INSTALL = 102, GUARD_REMOVE = 103 }; // advice that came with Linux 6.13

static void *note_mapped(void *start, size_t size, int access) {
    if (start != MAP_FAILED)
        set_protected((uintptr_t)start, size, !(access & PROT_WRITE));
    return start;
}

// Linux takes 0 for the usual key, and -1 for no change. Another key may be shut in the thread that wipes.
static int note_access(int result, const void *start, size_t size, int access, int key) {
    bool is_protected = !(access & PROT_WRITE) || key > 0;
    if (!result)
        set_protected((uintptr_t)start, size, is_protected);
    return result;
}

static int note_advice(int result, const void *start, size_t size, int advice) {
    if (!result && (advice == GUARD_INSTALL || advice == GUARD_REMOVE))
        set_protected((uintptr_t)start, size, advice == GUARD_INSTALL);
    return result;
}

// Before the call, since another thread may map the same pages as soon as it is made.
static void note_unmapping(const void *start, size_t size) {
    if ((uintptr_t)start % PAGE == 0)
        set_protected((uintptr_t)start, size, false);
}

// The kernel moves only a range whose pages are all alike.
static void *note_moved(void *moved, const void *start, size_t old_size, size_t size) {
    if (moved != MAP_FAILED) {
        bool is_protected = is_protected_page((uintptr_t)start);
        if (is_protected)
            set_protected((uintptr_t)start, old_size, false);
        set_protected((uintptr_t)moved, size, is_protected);
    }
    return moved;
}

EXPORTED void *mmap(void *hint, size_t size, int access, int flags, int file, off_t offset) {
    return note_mapped(NEXT(mmap)(hint, size, access, flags, file, offset), size, access);
}

EXPORTED void *mmap64(void *hint, size_t size, int access, int flags, int file, off64_t offset) {
    __typeof__(mmap64) *next = NEXT(mmap64) ? NEXT(mmap64) : NEXT(mmap);
    return note_mapped(next(hint, size, access, flags, file, offset), size, access);
}

EXPORTED int munmap(void *start, size_t size) {
    note_unmapping(start, size);
    return NEXT(munmap)(start, size);
}

EXPORTED void *mremap(void *start, size_t old_size, size_t size, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    void *place = va_arg(rest, void *); // a register, which is there whether it was given or not
    va_end(rest);
    return note_moved(NEXT(mremap)(start, old_size, size, flags, place), start, old_size, size);
}

EXPORTED int mprotect(void *start, size_t size, int access) {
    return note_access(NEXT(mprotect)(start, size, access), start, size, access, 0);
}

EXPORTED int pkey_mprotect(void *start, size_t size, int access, int key) {
    int result = NEXT(pkey_mprotect) ? NEXT(pkey_mprotect)(start, size, access, key)
                                     : (int)NEXT(syscall)(SYS_pkey_mprotect, start, size, access, key);
    return note_access(result, start, size, access, key);
}

EXPORTED int madvise(void *start, size_t size, int advice) {
    return note_advice(NEXT(madvise)(start, size, advice), start, size, advice);
}

bool changes_mappings(long number) {
    return number == SYS_mmap || number == SYS_munmap || number == SYS_mremap || number == SYS_mprotect ||
           number == SYS_pkey_mprotect || number == SYS_madvise;
}

long mapping_syscall(long number, long first, long second, long third, long fourth, long fifth, long sixth) {
    const void *start = (const void *)first;
    size_t size = (size_t)second;
    if (number == SYS_munmap)
        note_unmapping(start, size);
    long result = NEXT(syscall)(number, first, second, third, fourth, fifth, sixth);
    if (number == SYS_mmap)
        note_mapped((void *)result, size, (int)third);
    else if (number == SYS_mremap)
        note_moved((void *)result, start, size, (size_t)third);
    else if (number == SYS_mprotect || number == SYS_pkey_mprotect)
        note_access((int)result, start, size, (int)third, number == SYS_mprotect ? 0 : (int)fourth);
    else if (number == SYS_madvise)
        note_advice((int)result, start, size, (int)third);
    return result;
}
