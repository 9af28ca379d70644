// Which copy stands for a file. Nothing here allocates, so any thread may ask at any time.
#pragma once

#include "settings.h"

bool has_copies(const struct settings *settings, enum use use);
// The copy for this very file, by whatever path it was found, or NULL. It may be out of date.
const struct copy *copy_of(const struct settings *settings, enum use use, const struct identity *file);
// It looks afresh each time, so a process that starts after a vendor's update gets the update. The bytes are compared
// unless the kernel's time of the file's last change is the one that `app` saw.
bool is_usable(const struct copy *copy);
// The usable copy of the library at this path, or NULL. A bare name is not a file in the current folder.
const struct copy *library_copy(const struct settings *settings, const char *path);
