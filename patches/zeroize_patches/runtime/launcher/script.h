// The #! line of a script.
#pragma once

#include <stdbool.h>

enum { SCRIPT_START_BYTES = 255 }; // what the kernel takes of the line

struct script {
    const char *interpreter, *option; // all that follows the interpreter is one option, or NULL
};

// Reads the line as the kernel does. It cuts `start` into pieces.
bool parse_script(char *start, struct script *script);
