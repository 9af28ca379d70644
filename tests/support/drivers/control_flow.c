/* Enforces CET in software, one instruction at a time: a shadow stack, and endbr64 after indirect branches. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "residue.h"
#include "signals.h"

#define SEVEN 1L, 2L, 3L, 4L, 5L, 6L, 7L
enum branch { OTHER = 0, CALL = 1, RETURN = 2, INDIRECT = 4 };
enum { NOTRACK = 0x3e, BND = 0xf2, REP = 0xf3, ALTERNATE_STACK = 64 * 1024 };

static greg_t shadow[256];
static long height, returns, unpaired, unmarked;
static int previous;
static void *library_base;

static int classify(const unsigned char *code) {
    int tracked = INDIRECT;
    for (; *code == NOTRACK || *code == BND || *code == REP || (*code & 0xf0) == 0x40; code++)
        if (*code == NOTRACK) tracked = 0;
    if (*code == 0xe8) return CALL;
    if (*code == 0xc3 || *code == 0xc2) return RETURN;
    if (*code != 0xff) return OTHER;
    int operation = code[1] >> 3 & 7;
    return operation == 2 ? CALL | tracked : operation == 4 ? tracked : OTHER;
}

static void stepped(int signal, siginfo_t *info, ucontext_t *context) {
    const greg_t *registers = context->uc_mcontext.gregs;
    const unsigned char *code = (void *)registers[REG_RIP];
    Dl_info where;
    int in_library = dladdr(code, &where) && where.dli_fbase == library_base;
    if (height == 0 && in_library) previous = CALL | INDIRECT; /* the first trap comes after the harness's call */
    if (previous & CALL) shadow[height++] = *(greg_t *)registers[REG_RSP];
    if (previous & RETURN) returns++, unpaired += shadow[--height] != registers[REG_RIP];
    if (previous & INDIRECT) unmarked += in_library && memcmp(code, "\xf3\x0f\x1e\xfa", 4);
    previous = classify(code);
}

SCENARIO(cet) {
    Dl_info library;
    dladdr(dlsym(RTLD_DEFAULT, "brief"), &library);
    library_base = library.dli_fbase;
    sigaltstack(&(stack_t){.ss_sp = malloc(ALTERNATE_STACK), .ss_size = ALTERNATE_STACK}, NULL);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = (void *)stepped, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);
    /* The first round lets a library set itself up, which may involve the dynamic linker. */
    for (single_step = 0; single_step < 2; single_step++) {
        SHOW("%ld", MEASURE(brief, R_WORD)(SEVEN));
        SHOW("%ld", MEASURE(brief_recursion, R_WORD)(2));
        SHOW("%ld", MEASURE(brief_variadic, R_WORD)(7, SEVEN));
    }
    report_figure("returns", returns);
    report_figure("unpaired", unpaired + height);
    report_figure("unmarked", unmarked);
}
