// The loader asks its audit modules about a path before it expands $ORIGIN.
#pragma once

// The path as the loader will read it for the file `asker`, whose name is empty if it is the program. The result lasts
// until the next call.
const char *expand_origin(const char *path, const char *asker);
