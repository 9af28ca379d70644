// `system` and `popen` take no environment, and other threads may be using the process's own. So where that lacks
// something, the shell is told to add it and then to execute the command in a second shell.
#pragma once

#include <stddef.h>

// The hook of `system` sends its calls here.
int covering_system(const char *command);
// The most bytes that `write_command` needs, if the new entries have `added` bytes in all.
size_t room_for_command(const char *command, size_t added);
// `wanted` is `given`, with some entries replaced and others added at the end.
void write_command(char *end, const char *command, const char *const *given, const char *const *wanted);
