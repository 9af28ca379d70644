/* A server's loop, which answers one request and then waits for the next. It is a program, or a library and a main. */
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#ifndef ONLY_MAIN
static volatile uint64_t masked = ~0x5EC2E7D1C0DEF00DULL;

__attribute__((noinline)) static int answer(void) {
    volatile uint64_t key[160];
    for (int n = 0; n < 4; n++) key[n] = ~masked;
    return key[0] == key[3] ? 5 : 0;
}

int serve(void) {
    for (char request;;) {
        if (write(1, "done\n", answer()) < 0) return 1;
        if (read(0, &request, 1) != 1) exit(0);
    }
}
#endif

#ifndef ONLY_LIBRARY
int serve(void);

int main(void) { return serve(); }
#endif
