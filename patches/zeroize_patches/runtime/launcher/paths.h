// Paths, where /proc cannot be asked.
#pragma once

// The absolute path with no link in it, or NULL.
const char *real_path(const char *path);
