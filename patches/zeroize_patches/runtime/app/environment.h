// A list of NAME=VALUE that ends in NULL. Every other entry keeps its bytes and its place, however odd it is.
#pragma once

// The value, or NULL if this entry is not for that name.
const char *value_in(const char *assignment, const char *name);
// The first value, or NULL.
const char *variable(const char **environment, const char *name);
// Sets the variable unless it is set.
const char **with_default(const char **environment, const char *name, const char *value);
// Puts `entry` at the front of a list that colons divide, unless it is there already.
const char **with_first(const char **environment, const char *name, const char *entry);
