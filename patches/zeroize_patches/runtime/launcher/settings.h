// What `app` has to tell the launcher. launcher.py writes it, and says what each field means.
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct copy {
    const char *stock, *kept, *copy, *shown, *library_path;
    bool is_program;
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
    size_t longest_folder, required_count, copy_count;
    const char **required;
    struct copy *copies;
    struct setup plain, with_space;
};

void read_settings(const char *fields, struct settings *settings);
