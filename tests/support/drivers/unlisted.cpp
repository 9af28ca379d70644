// Enters samples/commands/unlisted.c where nothing lists a function. Exits 0 if all went as it does without an audit.
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern "C" {
extern const long distances[], own_distance;
long listed(long), waits(void (*)(void));
}

enum Which { BARE, TIDY, PATIENT, LANDING, COMPILED };
using Function = long (*)(long, void (*)(void));

static Function find(Which which) { return (Function)((const char *)&own_distance + own_distance + distances[which]); }
static bool works(Which which) { return find(which)(41, nullptr) == 42; }

static void *with_signals_blocked(void *) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, nullptr);
    waits([] {});
    pthread_sigmask(SIG_BLOCK, nullptr, &all);
    return (void *)(sigismember(&all, SIGTRAP) && works(BARE));
}

static volatile bool is_over;
static void *call_listed(void *) {
    while (!is_over) listed(1);
    return nullptr;
}

static sem_t parked, released;
static void *park(void *) { return (void *)waits([] { sem_post(&parked), sem_wait(&released); }); }

__attribute__((naked)) static long jump_in(long, long) {
    asm("mov %rdi, %r11; mov %rdi, -8(%rsp); mov %rsi, %rax; lea 1f(%rip), %rsi; sub $8, %rsp; mov %rdi, -8(%rsp);"
        "movq $0, (%rsp); jmp *%rax; 1: add $8, %rsp; ret");
}
__attribute__((naked)) static long by_tail_jump(long, Function) { asm("mov %rsi, %rax; xor %esi, %esi; jmp *%rax"); }

int main(int, char **words) {
#define ON(name) if (!strcmp(words[1], name))
    pthread_t thread;
    void *result;
    int status;
    ON("first") return !works(BARE);
    if (listed(1) != 2) return 1;
    ON("listed") return 0;
    ON("bare") return !(works(BARE) && works(BARE) && listed(1) == 2 && works(BARE));
    ON("tidy") return !works(TIDY);
    ON("compiled") return !works(COMPILED);
    ON("tail_jump") return by_tail_jump(41, find(BARE)) != 42;
    ON("jump") return jump_in(20, (long)find(LANDING)) != 41;
    ON("handler") return signal(SIGSEGV, _exit), !works(BARE);
    ON("crash") return signal(SIGSEGV, [](int) { _exit(0); }), find(COMPILED)(1, (void (*)())distances), 1;
    ON("in_handler") return signal(SIGUSR1, [](int) { is_over = works(BARE); }), raise(SIGUSR1), !is_over;
    ON("thread") {
        pthread_create(&thread, nullptr, with_signals_blocked, nullptr);
        return pthread_join(thread, &result), !result;
    }
    ON("child") return fork() ? (wait(&status), status != 0) : !works(BARE);
    ON("exception") {
        try {
            find(COMPILED)(1, [] { throw 7; });
        } catch (int thrown) {
            return thrown != 7 || !works(BARE);
        }
    }
    ON("race") {
        pthread_create(&thread, nullptr, call_listed, nullptr);
        for (int n = 0; n < 3000; n++)
            if (find(PATIENT)(100000, nullptr) != 200000) return 1;
        return is_over = true, pthread_join(thread, nullptr);
    }
    ON("parked") {
        sem_init(&parked, 0, 0), sem_init(&released, 0, 0);
        pthread_create(&thread, nullptr, park, nullptr);
        sem_wait(&parked);
        bool worked = works(COMPILED);
        return sem_post(&released), pthread_join(thread, nullptr), !worked;
    }
    ON("daemon") {  // it goes on when its standard input ends
        if (!fork() && getchar() == EOF && works(BARE)) puts("still works");
        return 0;
    }
    return 1;
}
