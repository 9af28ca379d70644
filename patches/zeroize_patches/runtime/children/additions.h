// Adds the folder's variables to an environment that lacks them, and takes them out again in the child.
//
// A note in the environment lists what was added. The child's loader has read the variables by the time that they are
// taken out, so the child is covered, and yet sees the environment that its parent gave it.
#pragma once

#include "app/settings.h"

// With this in its environment, a child gets just that environment.
#define LEAVE_ALONE "ZEROIZE_REWRITE_LEAVE_ALONE"

struct addition {
    const char *name, *value;
    bool is_default;
    bool is_passed_on;
    bool is_hidden; // this process was given this default, and no longer has it in its environment
};

struct additions {
    size_t count;
    struct addition *each;
    const char *note, *padding; // the names of two variables, which differ from folder to folder
};

// `environment` is what this process was started with.
void plan_additions(const struct settings *settings, const char *folder, const char **environment,
                    struct additions *additions);
// Takes out what the parent added. If the auxiliary vector followed the environment, it still does.
void hide_additions(const struct additions *additions, const char **environment);

// These two allocate nothing and make no system call, since they may run after vfork or in a signal handler.
// The bytes that `with_additions` needs, or zero if the environment lacks nothing.
size_t room_for_additions(const struct additions *additions, const char *const *environment);
// Every entry keeps its place, and its address unless it changes.
const char **with_additions(const struct additions *additions, const char *const *environment, void *room);
