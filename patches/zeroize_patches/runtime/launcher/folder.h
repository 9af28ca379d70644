// The folder that the launcher lies in.
#pragma once

#include "app/settings.h"

// Ends the process unless the loader can use the folder. `executed` is the path by which the launcher was started.
const char *find_folder(const char *executed, const struct settings *settings);
bool is_for_the_loader(const char *folder);
// Warns if the copy cannot be used.
bool check_copy(const struct copy *copy, bool is_thorough);
