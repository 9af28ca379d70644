// Questions about files. None leaves a descriptor open, or opens anything but a regular file.
#pragma once

#include <stdbool.h>
#include <stddef.h>

bool is_readable(const char *path);
bool is_executable_file(const char *path);
bool is_same_file(const char *one, const char *other);
bool has_same_bytes(const char *one, const char *other);
// Up to `size` bytes from the start of the file, and then zeros. It is empty if the file cannot be read.
char *read_start(const char *path, size_t size);
// The absolute path with no link in it, or NULL.
const char *real_path(const char *path);
