// Runs a program's copy in the process that the kernel has made for the stock program.
//
// A copy keeps every address, and only appends segments. So it is mapped over the stock program, the loader's variables
// are set back to what its file has, and the loader starts again on the kernel's stack. That needs nothing private to a
// loader. The process keeps its name, its /proc/self/exe and so its $ORIGIN, its AT_EXECFN and its security label.
#pragma once

#include "app/settings.h"

// Call it before any code of the program or its libraries has run, with the kernel's environment. It returns NULL if
// the program has no usable copy. Otherwise it returns only when called again after the new start, and gives the copy.
const struct copy *use_program_copy(const struct settings *settings, const char **arguments, const char **environment);
