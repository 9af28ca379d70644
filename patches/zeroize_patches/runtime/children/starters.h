// The functions that this module wraps and the headers of glibc 2.28 lack.
#pragma once

#include <spawn.h>

typedef int spawner(int *, const char *, const posix_spawn_file_actions_t *, const posix_spawnattr_t *, char *const *,
                    char *const *);

spawner pidfd_spawn, pidfd_spawnp;
int execveat(int folder, const char *path, char *const arguments[], char *const environment[], int flags);
// For a program that was linked before glibc 2.15, these give a script with no #! line to the shell.
spawner old_spawn, old_spawnp;

// The hook of `syscall` sends its calls of execve and execveat here.
long executing_syscall(long number, long first, long second, long third, long fourth, long fifth);
