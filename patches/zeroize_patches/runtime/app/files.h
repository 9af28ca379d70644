// Questions about files. None opens anything but a regular file.
//
// A module asks them when the program opens a library, so they keep to the kinds of system call that a loader makes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OWN_PROGRAM "/proc/self/exe"

// All is zero for anything but a regular file.
struct identity {
    bool is_regular;
    uint64_t device, inode, size;
    uint64_t changed; // in nanoseconds
    // The kernel's clock gave that time. The file system of an image may repeat the mtime, which anyone can set.
    bool is_stamped;
};

// The size spares a look at the path for nearly every other file.
struct known_file {
    const char *path;
    size_t size;
};

struct mapped_file {
    const uint8_t *bytes;
    size_t size;
    long descriptor;
};

struct identity identify(const char *path);
// With the arguments of fstatat.
struct identity identify_at(int folder, const char *path, int flags);
bool is_known_file(const struct identity *file, const struct known_file *known);
bool is_same_file(const char *one, const char *other);
bool is_readable(const char *path);
bool is_executable_file(const char *path);
// For a path that is known to lead to a regular file.
long open_file(const char *path);
void close_file(long file);
// It fails for an empty file. Whether or not it fails, `unmap_file` must follow.
bool map_file(const char *path, struct mapped_file *file);
void unmap_file(struct mapped_file *file);
bool has_same_bytes(const char *one, const char *other);
// Up to `size` bytes from the start of the file, and then zeros. It is empty if the file cannot be read.
char *read_start(const char *path, size_t size);
