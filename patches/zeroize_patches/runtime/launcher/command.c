#include "command.h"

#include "app/environment.h"
#include "app/execute.h"
#include "app/files.h"
#include "app/memory.h"
#include "app/output.h"
#include "script.h"
#include "system.h"
#include "text.h"

#define SHELL "/bin/sh"
#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" // a shell's, for servers in sbin

const char **places_of(const char *name, const char *search_path) {
    const char **places = concatenate(LIST(NULL), LIST(NULL));
    if (!*name || text_contains(name, "/"))
        return concatenate(places, LIST(name));
    for (const char *rest = search_path ? search_path : DEFAULT_PATH;; rest++) {
        size_t length = length_before(rest, ":");
        places = concatenate(places, LIST(length ? JOIN(first_bytes(rest, length), "/", name) : name));
        rest += length;
        if (!*rest)
            return places;
    }
}

// Returns only if `path` has no copy.
static void execute_copy(const char *path, const char **arguments, const char **environment,
                         const struct program *programs) {
    for (; programs->stock; programs++)
        if (is_same_file(path, programs->stock) && is_executable_file(path))
            execute_or_fail(programs->copy, arguments, environment);
}

// Returns only if `path` is no script, or its interpreter has no copy.
static void execute_script(const char *path, const char **arguments, const char **environment,
                           const struct program *programs) {
    struct script script;
    if (!is_executable_file(path) || !parse_script(read_start(path, SCRIPT_START_BYTES), &script))
        return;
    const char **rest = concatenate(LIST(path), arguments + 1);
    execute_copy(script.interpreter, concatenate(LIST(script.interpreter, script.option), rest), environment, programs);
    if (!script.option || !text_equals(base_name(script.interpreter), "env"))
        return;
    char *found = allocate(PATH_MAX);
    const char *search_path = variable(environment, "PATH");
    if (find_command(script.option, search_path ? search_path : DEFAULT_PATH, found))
        execute_copy(found, concatenate(LIST(script.option), rest), environment, programs);
}

// Gives the error, if it returns.
static long execute_at(const char *path, const char **arguments, const char **environment,
                       const struct program *programs) {
    if (programs->stock) {
        execute_copy(path, arguments, environment, programs);
        execute_script(path, arguments, environment, programs);
    }
    long error = execute_file(path, arguments, environment);
    if (error != ENOEXEC || after_prefix(read_start(path, SCRIPT_START_BYTES), "\177ELF"))
        return error;
    // POSIX gives a script with no #! line to the shell.
    arguments = concatenate(LIST(SHELL, "--", path), arguments + 1);
    execute_copy(SHELL, arguments, environment, programs);
    return execute_file(SHELL, arguments, environment);
}

void execute(const char **arguments, const char **environment, const struct program *programs) {
    long reported = ENOENT;
    for (const char **place = places_of(*arguments, variable(environment, "PATH")); *place; place++) {
        long error = execute_at(*place, arguments, environment, programs);
        if (error == ENOENT || error == ENOTDIR)
            continue;
        reported = error;
        if (error != EACCES && error != ELOOP && error != ENAMETOOLONG) // else a later folder may have it
            break;
    }
    warn(JOIN(*arguments, ": ", describe_error(reported)));
    exit_process(reported == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_EXECUTE);
}
