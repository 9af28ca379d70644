#include "shell.h"

#include <stdio.h>
#include <stdlib.h>

#include "app/bytes.h"
#include "children.h"
#include "next.h"
#include "process/descriptors.h"
#include "system.h"
#include "text.h"

#define QUOTED_QUOTE "'\\''"
#define BEFORE "export"
#define BETWEEN "; exec /bin/sh -c --"
#define AFTER " sh"
enum { LONGEST_ARGUMENT = 32 * PAGE - 1 }; // the kernel's limit

static __typeof__(&system) next_system;
static __typeof__(&popen) next_popen;

struct call {
    const char *command, *mode; // `system` has no mode
    const char *const *environment;
    size_t additions_room;
    int status;
    FILE *pipe;
};

void find_next_shell_callers(void) {
    next_system = find_next("system", DEFAULT_VERSION);
    next_popen = find_next("popen", DEFAULT_VERSION);
}

static char *append_word(char *end, const char *word) {
    end = append_text(end, " '");
    for (; *word; word++)
        end = *word == '\'' ? append_text(end, QUOTED_QUOTE) : append_bytes(end, word, 1);
    return append_text(end, "'");
}

size_t room_for_command(const char *command, size_t added) {
    return sizeof BEFORE BETWEEN AFTER + (sizeof QUOTED_QUOTE - 1) * (text_length(command) + 1 + added);
}

void write_command(char *end, const char *command, const char *const *given, const char *const *wanted) {
    end = append_text(end, BEFORE);
    for (; *wanted; wanted++, given += *given != NULL)
        if (*wanted != *given)
            end = append_word(end, *wanted);
    append_text(append_word(append_text(end, BETWEEN), command), AFTER);
}

static void perform(void *room, void *context) {
    struct call *call = context;
    const char *command = call->command;
    if (room) {
        char *longer = (char *)room + call->additions_room;
        write_command(longer, command, call->environment, with_additions(&additions, call->environment, room));
        command = text_length(longer) <= LONGEST_ARGUMENT ? longer : command;
    }
    if (call->mode)
        call->pipe = next_popen(command, call->mode);
    else
        call->status = next_system(command);
}

static struct call run_command(const char *command, const char *mode) {
    static const char *const empty[] = {NULL};
    if (!next_popen) // an earlier constructor is calling
        find_next_shell_callers();
    share_descriptors();
    struct call call = {command, mode, environ ? (const char *const *)environ : empty, 0, 0, NULL};
    call.additions_room = command ? room_for_additions(&additions, call.environment) : 0;
    if (call.additions_room && can_load_modules())
        with_room(call.additions_room + room_for_command(command, call.additions_room), perform, &call);
    else
        perform(NULL, &call);
    return call;
}

int covering_system(const char *command) {
    return run_command(command, NULL).status;
}

EXPORTED FILE *popen(const char *command, const char *mode) {
    return run_command(command, mode).pipe;
}
