// One line on standard error, from code inside another file.
#pragma once

#include "system.h"

#define LINE(text) "zeroize-rewrite: " text "\n"
#define SAY(text) say(LINE(text), sizeof LINE(text) - 1)
// Ends the process as abort does.
#define DIE(text) die(LINE(text), sizeof LINE(text) - 1)

void say(const char *line, size_t length);
_Noreturn void die(const char *line, size_t length);
