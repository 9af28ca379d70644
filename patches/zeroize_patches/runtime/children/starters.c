// The functions that execute a program. The C library's own calls among them pass no wrapper, so each has one.

#include "starters.h"

#include <stdarg.h>

#include "app/copies.h"
#include "app/environment.h"
#include "app/execute.h"
#include "app/memory.h"
#include "children.h"
#include "next.h"
#include "process/descriptors.h"

#define DEFAULT_PATH "/bin:/usr/bin" // execvp's

__asm__(".symver old_spawn, posix_spawn@GLIBC_2.2.5, remove\n"
        ".symver old_spawnp, posix_spawnp@GLIBC_2.2.5, remove\n");

// One that ends in _P looks for the name on PATH.
enum function {
    EXECVE,
    EXECVE_P,
    EXECV,
    EXECV_P,
    EXECVEAT,
    FEXECVE,
    RAW_EXECVE,
    RAW_EXECVEAT,
    SPAWN,
    SPAWN_P,
    OLD_SPAWN,
    OLD_SPAWN_P,
    PIDFD,
    PIDFD_P,
    FUNCTIONS
};
// The raw ones have no name, as they go straight to the kernel: a program's own execve may be what calls `syscall`.
static const char names[FUNCTIONS][sizeof "posix_spawnp"] = {
    "execve", "execvpe",     "execv",        "execvp",      "execveat",     "fexecve",     "",
    "",       "posix_spawn", "posix_spawnp", "posix_spawn", "posix_spawnp", "pidfd_spawn", "pidfd_spawnp"};
static void *next[FUNCTIONS];

struct call {
    enum function function;
    const char *path;
    char *const *arguments, *const *environment;
    int folder, flags;
    int *process;
    const posix_spawn_file_actions_t *actions;
    const posix_spawnattr_t *attributes;
    int result;
};

void find_next_starters(void) {
    for (size_t n = 0; n < FUNCTIONS; n++)
        if (*names[n])
            next[n] = find_next(names[n], n == OLD_SPAWN || n == OLD_SPAWN_P ? OLD_VERSION : DEFAULT_VERSION);
}

static bool is_spawn(const struct call *call) {
    return call->function >= SPAWN;
}

static int execute_at(const struct call *call, char *const *environment) {
    if (call->function == EXECVEAT && next[EXECVEAT])
        return ((__typeof__(&execveat))next[EXECVEAT])(call->folder, call->path, call->arguments, environment,
                                                       call->flags);
    errno = (int)-system_call_6(SYS_execveat, call->folder, (long)call->path, (long)call->arguments, (long)environment,
                                call->flags, 0);
    return -1;
}

static int perform(const struct call *call, char *const *environment) {
    enum function function = call->function;
    if ((function == EXECV || function == EXECV_P) && environment != environ)
        function = function == EXECV ? EXECVE : EXECVE_P;
    switch (function) {
    case EXECV:
    case EXECV_P:
        return ((__typeof__(&execv))next[function])(call->path, call->arguments);
    case EXECVE:
    case EXECVE_P:
        return ((__typeof__(&execve))next[function])(call->path, call->arguments, environment);
    case RAW_EXECVE:
        errno = (int)execute_file(call->path, (const char **)call->arguments, (const char **)environment);
        return -1;
    case EXECVEAT:
    case RAW_EXECVEAT:
        return execute_at(call, environment);
    case FEXECVE:
        return ((__typeof__(&fexecve))next[function])(call->folder, call->arguments, environment);
    default:
        if (!next[function])
            return ENOSYS;
        return ((spawner *)next[function])(call->process, call->path, call->actions, call->attributes, call->arguments,
                                           environment);
    }
}

static const char *const *given_environment(const struct call *call) {
    static const char *const empty[] = {NULL};
    return call->environment ? (const char *const *)call->environment : empty;
}

static void perform_with_additions(void *room, void *context) {
    struct call *call = context;
    if (room)
        call->result = perform(call, (char *const *)with_additions(&additions, given_environment(call), room));
    if (!room || (is_spawn(call) ? call->result : errno) == E2BIG)
        call->result = perform(call, call->environment);
}

// No module gets into a static program, so its parent must execute the copy.
static __attribute__((noinline)) void lead_to_copy(struct call *call) {
    char found[PATH_MAX];
    enum function function = call->function;
    const char *path = call->path;
    if (function == EXECVE_P || function == EXECV_P || function == SPAWN_P || function == OLD_SPAWN_P ||
        function == PIDFD_P) {
        const char *search_path = environ ? variable((const char **)environ, "PATH") : NULL;
        path = find_command(path, search_path ? search_path : DEFAULT_PATH, found) ? found : "";
    }
    if (call->actions && *path != '/') // they may change the working directory
        return;
    bool has_folder = function == EXECVEAT || function == RAW_EXECVEAT || function == FEXECVE;
    struct identity file = identify_at(has_folder ? call->folder : AT_FDCWD, path, call->flags);
    const struct copy *copy = copy_of(&settings, EXECUTED, &file);
    if (!copy || !is_executable_file(copy->stock.path) || !is_usable(copy))
        return;
    call->path = copy->copy;
    if (has_folder)
        call->function = function == RAW_EXECVEAT ? RAW_EXECVE : EXECVE;
}

static int start_child(struct call call) {
    share_descriptors();
    if (!next[EXECVE]) // an earlier constructor is calling
        find_next_starters();
    if (has_copies(&settings, EXECUTED) && !variable((const char **)given_environment(&call), LEAVE_ALONE))
        lead_to_copy(&call);
    size_t room = room_for_additions(&additions, given_environment(&call));
    if (!room || !can_load_modules())
        return perform(&call, call.environment);
    with_room(room, perform_with_additions, &call);
    return call.result;
}

static int execute(enum function function, const char *path, char *const *arguments, char *const *environment) {
    return start_child(
        (struct call){.function = function, .path = path, .arguments = arguments, .environment = environment});
}

EXPORTED int execve(const char *path, char *const arguments[], char *const environment[]) {
    return execute(EXECVE, path, arguments, environment);
}

EXPORTED int execvpe(const char *name, char *const arguments[], char *const environment[]) {
    return execute(EXECVE_P, name, arguments, environment);
}

EXPORTED int execv(const char *path, char *const arguments[]) {
    return execute(EXECV, path, arguments, environ);
}

EXPORTED int execvp(const char *name, char *const arguments[]) {
    return execute(EXECV_P, name, arguments, environ);
}

EXPORTED int execveat(int folder, const char *path, char *const arguments[], char *const environment[], int flags) {
    return start_child((struct call){EXECVEAT, path, arguments, environment, folder, .flags = flags});
}

EXPORTED int fexecve(int file, char *const arguments[], char *const environment[]) {
    return start_child((struct call){FEXECVE, "", arguments, environment, file, .flags = AT_EMPTY_PATH});
}

long executing_syscall(long number, long first, long second, long third, long fourth, long fifth) {
    if (number == SYS_execve)
        return execute(RAW_EXECVE, (const char *)first, (char *const *)second, (char *const *)third);
    return start_child((struct call){RAW_EXECVEAT, (const char *)second, (char *const *)third, (char *const *)fourth,
                                     (int)first, .flags = (int)fifth});
}

static int execute_listed(enum function function, const char *path, const char *first, va_list rest) {
    size_t count = 0;
    va_list again;
    va_copy(again, rest);
    for (const char *each = first; each; each = va_arg(again, const char *))
        count++;
    va_end(again);
    char **arguments = (char **)__builtin_alloca((count + 1) * sizeof *arguments);
    arguments[0] = (char *)first;
    for (size_t n = 1; n <= count; n++)
        arguments[n] = va_arg(rest, char *);
    return execute(function, path, arguments, function == EXECVE ? va_arg(rest, char *const *) : environ);
}

#define LISTED(name, function)                                                                                         \
    EXPORTED int name(const char *path, const char *first, ...) {                                                      \
        va_list rest;                                                                                                  \
        va_start(rest, first);                                                                                         \
        int result = execute_listed(function, path, first, rest);                                                      \
        va_end(rest);                                                                                                  \
        return result;                                                                                                 \
    }

LISTED(execl, EXECV)
LISTED(execle, EXECVE)
LISTED(execlp, EXECV_P)

#define SPAWNER(name, function)                                                                                        \
    EXPORTED int name(int *process, const char *path, const posix_spawn_file_actions_t *actions,                       \
                      const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {       \
        return start_child(                                                                                            \
            (struct call){function, path, arguments, environment, 0, 0, process, actions, attributes, 0});             \
    }

SPAWNER(posix_spawn, SPAWN)
SPAWNER(posix_spawnp, SPAWN_P)
SPAWNER(old_spawn, OLD_SPAWN)
SPAWNER(old_spawnp, OLD_SPAWN_P)
SPAWNER(pidfd_spawn, PIDFD)
SPAWNER(pidfd_spawnp, PIDFD_P)
