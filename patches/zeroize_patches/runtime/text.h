// Strings that end in a zero byte.
#pragma once

#include <stdbool.h>
#include <stddef.h>

size_t text_length(const char *text);
// The length of the part before the first of the `stops`, or before the end.
size_t length_before(const char *text, const char *stops);
// What follows `prefix`, or NULL if the text does not start with it.
const char *after_prefix(const char *text, const char *prefix);
// What follows the last slash.
const char *base_name(const char *path);
bool text_equals(const char *one, const char *other);
bool text_contains(const char *text, const char *part);
bool is_control(char letter);
