// Finds and executes a file.
#pragma once

#include "system.h"

// Gives the error, if it returns.
long execute_file(const char *path, const char **arguments, const char **environment);
const char *describe_error(long error);
// The stock program never runs in place of a copy that fails.
_Noreturn void execute_or_fail(const char *copy, const char **arguments, const char **environment);
// Writes the path of the first executable file that the name stands for. It allocates nothing.
bool find_command(const char *name, const char *search_path, char found[PATH_MAX]);
