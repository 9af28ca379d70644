/* `interrupting SCENARIO` sends signals to a call that waits in the library's own code. */
#define _GNU_SOURCE
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unistd.h>

#include "ordinary.h"
#include "secret.h"
#include "try_read.h"

#define WHEN(name) if (!strcmp(words[1], name))
static volatile long is_done, seen;
static const void *volatile frame;
static const char *volatile reading;
static unsigned long alternate[8192];
static volatile unsigned long inverted = ~SECRET;

static long secrets(const void *start, size_t size) {
    long count = 0;
    for (size_t n = 0; n < size / 8; n++) count += ~((const volatile unsigned long *)start)[n] == inverted;
    return count;
}

static void pry(int number, siginfo_t *info, void *place) {
    ucontext_t *context = place;
    if (!frame || is_done) return;
    seen = secrets(context->uc_mcontext.gregs, sizeof(gregset_t)) + secrets(context->uc_mcontext.fpregs, 512);
    seen += secrets(alternate, sizeof alternate);
    reading = try_read(frame);
    is_done = work(info->si_signo) == SIGALRM + 1;
}

static void finish(int number) { is_done = frame != NULL; }
static void leave(int number) { if (frame) siglongjmp(recover, 1); }
static long spin(void) { return spins_until(&is_done, (const void **)&frame); }
static void tick(void) { setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL); }

static void *spin_until_cancelled(void *unused) {
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    return (void *)spin();
}

int main(int count, char **words) {
    setvbuf(stdout, NULL, _IONBF, 0), catch_faults();
    if (!strcmp(words[1], "same_stack") || !strcmp(words[1], "alternate_stack")) {
        int flags = SA_SIGINFO;
        WHEN("alternate_stack") sigaltstack(&(stack_t){alternate, 0, sizeof alternate}, NULL), flags |= SA_ONSTACK;
        sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = pry, .sa_flags = flags}, NULL), tick();
        long result = spin();
        printf("%ld %d %s\n", result, seen > 0, reading);
    }
    WHEN("by_signal") signal(SIGALRM, finish), tick(), printf("%ld\n", spin());
    WHEN("jumping_out") {
        signal(SIGALRM, leave), tick();
        if (!sigsetjmp(recover, 1)) spin();
        signal(SIGALRM, SIG_IGN), printf("%s %ld\n", try_read(frame), work(1));
    }
    WHEN("of_glibc") {
        pthread_t thread;
        void *result;
        pthread_create(&thread, NULL, spin_until_cancelled, NULL);
        while (!frame) usleep(1000);
        printf("%d ", setgid(getgid()));
        pthread_cancel(thread), pthread_join(thread, &result), printf("%d\n", result == PTHREAD_CANCELED);
    }
    WHEN("no_system_call") {
        work(1), prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT);
        syscall(SYS_exit, write(1, "3\n", work(1)) != 2);
    }
}
