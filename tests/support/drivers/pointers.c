/* `pointers LIBRARY NAME:CHOICE...` gets at a function as the name's prefix says, and calls it on a painted stack.
 * For each it prints the result, the copies of the secret left there, and where in the library the call went. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "secret.h"

typedef long (*fn)(long);
struct pair { long number; fn function; };

static unsigned long stack[1 << 15];
static fn target;
static long choice, result;

static void call(void) { result = target(choice); }
static void receive(fn function) { target = function; }

static void obtain(const char *name, void *symbol) {
    if (!strncmp(name, "run", 3)) target = symbol;
    if (!strncmp(name, "get", 3)) target = ((fn (*)(long))symbol)(choice);
    if (!strncmp(name, "pair", 4)) target = ((struct pair (*)(long))symbol)(choice).function;
    if (!strncmp(name, "table", 5)) target = ((struct pair *(*)(long))symbol)(choice)->function;
    if (!strncmp(name, "out", 3)) ((void (*)(long, fn *))symbol)(choice, &target);
    if (!strncmp(name, "give", 4)) ((void (*)(long, void (*)(fn)))symbol)(choice, receive);
}

int main(int count, char **arguments) {
    static ucontext_t back, painted;
    void *library = dlopen(arguments[1], RTLD_LAZY);
    if (!library) return fputs(dlerror(), stderr), 2;
    for (int n = 2; n < count; n++) {
        char *name = strtok(arguments[n], ":");
        choice = atol(strtok(0, ":"));
        obtain(name, dlsym(library, name));
        if (!strncmp(name, "set", 3)) {
            ((void (*)(long))dlsym(library, name))(choice);
            memcpy(name, "var", 3);
            target = *(fn *)dlsym(library, name);
        }
        memset(stack, 0xa5, sizeof stack);
        getcontext(&painted);
        painted.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
        painted.uc_link = &back;
        makecontext(&painted, call, 0);
        swapcontext(&back, &painted);
        int copies = 0;
        for (size_t word = 0; word < sizeof stack / sizeof *stack; word++) copies += stack[word] == SECRET;
        Dl_info place = {0};
        dladdr(target, &place);
        printf("%ld %d %lu\n", result, copies, (unsigned long)target - (unsigned long)place.dli_fbase);
    }
}
