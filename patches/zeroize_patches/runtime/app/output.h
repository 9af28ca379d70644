// What the launcher and the modules print, and how they end the process.
#pragma once

#include <stdbool.h>

#define MESSAGE_PREFIX "zeroize-rewrite: "
#define RENEW "; run `zeroize-rewrite app` again"

// As env(1) has them.
enum { EXIT_LAUNCHER_FAILED = 125, EXIT_CANNOT_EXECUTE = 126, EXIT_NOT_FOUND = 127 };

bool write_text(int descriptor, const char *text);
// One line on standard error. A control character, which a path may have, is shown as a question mark.
void warn(const char *message);
_Noreturn void fail(const char *message);
