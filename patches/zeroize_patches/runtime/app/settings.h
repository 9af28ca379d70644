// What the launcher and the modules are told of their folder. _batch/settings.py writes it, and explains each field.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "files.h"

enum use { LOADED, MAPPED, EXECUTED };

struct copy {
    struct known_file stock;
    size_t changed;
    const char *kept, *copy, *shown, *name, *library_path, *direct;
    enum use use;
};

struct variable {
    const char *name, *value;
    bool is_default, is_in_folder;
};

// The ways to start a command differ if the folder's path has a space in it.
struct setup {
    size_t variable_count;
    struct variable *variables;
    const char *unit;
};

struct settings {
    const char *marker;
    size_t longest_folder, required_count, copy_count, bound_count;
    const char **required;
    struct copy *copies;
    struct known_file *bound_now;
    struct setup plain, with_space;
    const struct setup *setup; // one of the two, once the folder is known
};

// They are added as a segment, on the first page past the linker's end of the file.
const char *own_settings(void);
void read_settings(const char *fields, struct settings *settings);
// Makes the paths that start from the folder absolute, but for `marker` and `required`, by which it is found.
void place_in_folder(struct settings *settings, const char *folder);
// The folder of the module at this absolute path, which ends in loader/PLATFORM/NAME, or NULL.
const char *folder_of_module(const char *path);
