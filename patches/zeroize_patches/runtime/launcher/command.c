#include "command.h"

#include "environment.h"
#include "files.h"
#include "memory.h"
#include "output.h"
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

static long execute_file(const char *path, const char **arguments, const char **environment) {
    return -system_call(SYS_execve, (long)path, (long)arguments, (long)environment);
}

static const char *describe(long error) {
    switch (error) {
    case ENOENT:
    case ENOTDIR:
        return "not found";
    case EACCES:
        return "permission denied";
    case ENOEXEC:
        return "not a program for this machine";
    case E2BIG:
        return "the arguments and the environment are too long";
    case ENOMEM:
        return "out of memory";
    case ETXTBSY:
        return "the file is being written";
    case ENAMETOOLONG:
        return "the name is too long";
    case ELOOP:
        return "too many links or interpreters";
    default:
        return "the kernel refuses to execute it";
    }
}

// Returns only if `path` has no copy. The stock program never runs in place of a copy that fails.
static void execute_copy(const char *path, const char **arguments, const char **environment,
                         const struct program *programs) {
    for (; programs->stock; programs++)
        if (is_same_file(path, programs->stock) && is_executable_file(path)) {
            long error = execute_file(programs->copy, arguments, environment);
            warn(JOIN("the hardened copy of the program cannot be executed: ", describe(error)));
            exit_process(EXIT_CANNOT_EXECUTE);
        }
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
    const char **place = places_of(script.option, variable(environment, "PATH"));
    while (*place && !is_executable_file(*place))
        place++;
    if (*place)
        execute_copy(*place, concatenate(LIST(script.option), rest), environment, programs);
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
    warn(JOIN(*arguments, ": ", describe(reported)));
    exit_process(reported == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_EXECUTE);
}
