// Puts a library's direct copy, whose calls to its own exports skip their slots, in the place of the ordinary one.
#pragma once

#include <link.h>
#include <stdbool.h>

// Another audit module may bind any name elsewhere.
bool has_other_audit_module(const char **environment);
// For the stock library or its copy, mapped and not yet relocated. It does nothing to the stock one, or if another file
// may define one of those exports.
void use_direct_copy(const struct link_map *library, const char *path);
