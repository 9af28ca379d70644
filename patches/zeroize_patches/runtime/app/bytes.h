// Writes and compares text in memory that the caller has.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Each ends the text with a zero byte, and gives that byte's address. The source may overlap, if it lies higher.
char *append_text(char *end, const char *text);
char *append_bytes(char *end, const char *text, size_t length);
bool bytes_equal(const void *one, const void *other, size_t size);
// Where `entry` stands whole in a list that colons divide, or NULL.
const char *find_entry(const char *list, const char *entry);
