/* `app_starts` prints what a program can learn of its own start, and on standard error what it has mapped.
 * `app_starts WAY PROGRAM ENTRY...` starts PROGRAM in that way, with just those entries in its environment. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int execveat(int, const char *, char *const *, char *const *, int) __attribute__((weak));
extern const unsigned __rseq_size __attribute__((weak));
extern const Elf64_Ehdr __ehdr_start;
#ifdef OLD_SPAWN
__asm__(".symver posix_spawn, posix_spawn@GLIBC_2.2.5");
#endif

static char zeros[100000];
static __thread int initialised = 7;

static int agrees_with_header(struct dl_phdr_info *file, size_t size, void *unused) {
    return (char *)file->dlpi_phdr == (char *)&__ehdr_start + __ehdr_start.e_phoff ? 1 : -1;
}

static int show(char **words, char **variables) {
    static char text[99999];
    printf("exe %.*s\n", (int)readlink("/proc/self/exe", text, sizeof text), text);
    prctl(PR_GET_NAME, text);
    Dl_info place = {"none"};
    dladdr(show, &place);
    printf("name %s, executed %s, dladdr %s\n", text, (char *)getauxval(AT_EXECFN), place.dli_fname);
    printf("rseq %d, headers %d\n", &__rseq_size && __rseq_size, dl_iterate_phdr(agrees_with_header, NULL));
    printf("storage %d %d, first free descriptor %d\n", initialised, !memcmp(zeros, zeros + 1, sizeof zeros - 1), dup(0));
    for (int n = 0; n < 99; n++) memset(malloc(50000), 1, 50000);
    while (*words) printf("word %s\n", *words++);
    while (*variables) printf("variable %s\n", *variables++);
    unsigned long *pair = (unsigned long *)variables + 1; /* as Go finds it */
    while (*pair && *pair != AT_PAGESZ) pair += 2;
    printf("page %lu\n", pair[1]);
    text[fread(text, 1, sizeof text - 1, fopen("/proc/self/maps", "r"))] = 0;
    if (getenv("SHOW_MAPS")) fputs(text, stdout);
    char *copy = strstr(text, "/copies/");
    fprintf(stderr, "%s%s%s", copy && copy < strchr(text, '\n') ? "program " : "", /* which lies lowest */
            strstr(text, "/root/libvendor") ? "library " : "", strstr(text, "zeroize-wipe.so") ? "wipe" : "");
    if (getenv("PYTHONMALLOC")) fprintf(stderr, " %s", getenv("PYTHONMALLOC"));
    return 0;
}

int main(int count, char **words, char **variables) {
    if (count < 3) return show(words, variables);
    char *way = words[1], *path = words[2], *arguments[] = {path, "it's", NULL}, **wanted = words + 3, command[999];
    int child, status, error = 0;
    sprintf(command, "%s \"it's\"", path);
    if (!strcmp(way, "execve")) return execve(path, arguments, wanted);
    if (!strcmp(way, "execle")) return execle(path, path, "it's", NULL, wanted);
    if (!strcmp(way, "execvpe")) return execvpe(path, arguments, wanted);
    if (!strcmp(way, "fexecve")) return fexecve(open(path, O_RDONLY), arguments, wanted);
    if (!strcmp(way, "execveat") && execveat) return execveat(AT_FDCWD, path, arguments, wanted, 0);
    if (!strcmp(way, "syscall")) return syscall(SYS_execve, path, arguments, wanted);
    if (!strcmp(way, "syscall_at")) return syscall(SYS_execveat, AT_FDCWD, path, arguments, wanted, 0);
    if (!strcmp(way, "null")) return execve(path, arguments, NULL);
    if (!strcmp(way, "vfork") && !vfork()) _exit(execve(path, arguments, wanted));
    if (!strcmp(way, "posix_spawn")) error = posix_spawn(&child, path, NULL, NULL, arguments, wanted);
    if (!strcmp(way, "posix_spawnp")) error = posix_spawnp(&child, path, NULL, NULL, arguments, wanted);
    if (error) return printf("error %d\n", error), 1;
    environ = wanted;
    if (!strcmp(way, "execv")) return execv(path, arguments);
    if (!strcmp(way, "execvp")) return execvp(path, arguments);
    if (!strcmp(way, "execl")) return execl(path, path, "it's", NULL);
    if (!strcmp(way, "execlp")) return execlp(path, path, "it's", NULL);
    if (!strcmp(way, "system")) return system(command) != 0;
    if (!strcmp(way, "popen")) {
        FILE *pipe = popen(command, "r");
        while (fgets(command, sizeof command, pipe)) fputs(command, stdout);
        return pclose(pipe) != 0;
    }
    return wait(&status) < 0 || status;
}
