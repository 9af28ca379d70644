// Finds the command and executes it, or its hardened copy.
#pragma once

// A list of these ends with one whose `stock` is NULL.
struct program {
    const char *stock, *copy;
};

// The paths at which a command is looked for, in order. `search_path` is the value of PATH, or NULL.
const char **places_of(const char *name, const char *search_path);
_Noreturn void execute(const char **arguments, const char **environment, const struct program *programs);
