// Runs a program's copy where the command is `ld.so [OPTION...] PROGRAM [WORD...]`.
//
// The loader has mapped the program itself by then, and the kernel's record of the start is the loader's. So the same
// command is executed again with the copy in it, and with an option that keeps the program's name.
#pragma once

#include "app/settings.h"

// `arguments` are the program's own. It returns if there is no usable copy, no /proc, or no such option.
void execute_copy_by_loader(const struct settings *settings, const char **arguments, const char **environment);
