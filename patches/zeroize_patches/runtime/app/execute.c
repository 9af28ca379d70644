#include "execute.h"

#include "bytes.h"
#include "files.h"
#include "memory.h"
#include "output.h"
#include "text.h"

long execute_file(const char *path, const char **arguments, const char **environment) {
    return -system_call(SYS_execve, (long)path, (long)arguments, (long)environment);
}

const char *describe_error(long error) {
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

void execute_or_fail(const char *copy, const char **arguments, const char **environment) {
    long error = execute_file(copy, arguments, environment);
    warn(JOIN("the hardened copy of the program cannot be executed: ", describe_error(error)));
    exit_process(EXIT_CANNOT_EXECUTE);
}

bool find_command(const char *name, const char *search_path, char found[PATH_MAX]) {
    if (text_contains(name, "/") && text_length(name) < PATH_MAX) {
        append_text(found, name);
        return is_executable_file(found);
    }
    for (const char *rest = search_path;; rest++) {
        size_t length = length_before(rest, ":");
        if (length + 1 + text_length(name) < PATH_MAX) {
            append_text(append_text(append_bytes(found, rest, length), length ? "/" : ""), name);
            if (is_executable_file(found))
                return true;
        }
        rest += length;
        if (!*rest)
            return false;
    }
}
