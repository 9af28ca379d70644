// Linux on x86-64, without a C library. A system call that fails gives the negated error number.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    SYS_READ = 0,
    SYS_WRITE = 1,
    SYS_OPEN = 2,
    SYS_CLOSE = 3,
    SYS_STAT = 4,
    SYS_MMAP = 9,
    SYS_ACCESS = 21,
    SYS_EXECVE = 59,
    SYS_GETCWD = 79,
    SYS_READLINK = 89,
    SYS_EXIT_GROUP = 231,
};
enum { ENOENT = 2, E2BIG = 7, ENOEXEC = 8, ENOMEM = 12, EACCES = 13, ENOTDIR = 20, EINVAL = 22, ETXTBSY = 26 };
enum { ENAMETOOLONG = 36, ELOOP = 40 };
enum { O_RDONLY = 0, X_OK = 1, R_OK = 4, S_IFMT = 0170000, S_IFREG = 0100000 };
enum { PROT_READ = 1, PROT_WRITE = 2, MAP_PRIVATE = 2, MAP_ANONYMOUS = 0x20 };
enum { STDOUT = 1, STDERR = 2, AT_EXECFN = 31, PAGE = 4096, PATH_MAX = 4096 };

struct file_status {
    uint64_t device, inode, links;
    uint32_t mode, user, group, padding;
    uint64_t special_device, size, rest[11];
};
_Static_assert(sizeof(struct file_status) == 144, "the kernel's struct stat");

static inline long system_call(long number, long first, long second, long third) {
    long result;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(number), "D"(first), "S"(second), "d"(third)
                     : "rcx", "r11", "memory");
    return result;
}

// Gives zeroed memory, or NULL.
static inline void *map_memory(size_t size) {
    register long flags __asm__("r10") = MAP_PRIVATE | MAP_ANONYMOUS;
    register long file __asm__("r8") = -1;
    register long offset __asm__("r9") = 0;
    long result;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"((long)SYS_MMAP), "D"(0L), "S"(size), "d"((long)(PROT_READ | PROT_WRITE)), "r"(flags),
                       "r"(file), "r"(offset)
                     : "rcx", "r11", "memory");
    return result < 0 ? NULL : (void *)result;
}

static inline _Noreturn void exit_process(int code) {
    system_call(SYS_EXIT_GROUP, code, 0, 0);
    __builtin_unreachable();
}
