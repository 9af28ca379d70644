/* `filtered PROGRAM SCENARIO [VERDICT LIBRARY]...` runs the program under filters with that verdict on the pkey calls. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static unsigned verdict(const char *word) {
    switch (*word) {
    case 'k': return SECCOMP_RET_KILL_PROCESS;
    case 't': return SECCOMP_RET_TRAP;
    case 'r': return SECCOMP_RET_ERRNO | EPERM;
    default: return SECCOMP_RET_ALLOW;
    }
}

int main(int count, char **words) {
    for (int n = 3, status; n < count; n += 2) {
        struct sock_filter rules[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
            BPF_JUMP(BPF_JMP | BPF_JGE, SYS_pkey_mprotect, 0, 2),
            BPF_JUMP(BPF_JMP | BPF_JGT, SYS_pkey_free, 1, 0),
            BPF_STMT(BPF_RET, verdict(words[n])),
            BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        };
        dprintf(1, "--\n");
        if (!fork()) {
            dup2(1, 2), prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            if (!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){5, rules}))
                execl(words[1], words[1], words[2], words[n + 1], NULL);
            _exit(127);
        }
        wait(&status), dprintf(1, "status %d\n", status & ~WCOREFLAG);
    }
}
