/* filled_heap MEBIBYTES: fills the heap with blocks of 24 to 1,016 random bytes, and frees a last one that holds what it
   reads from its input. Then it waits for the end of that input. */
#include <stdint.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

void *volatile kept;

static uint64_t next(void) { /* xorshift64 */
    static uint64_t state = 1;
    state ^= state << 13, state ^= state >> 7;
    return state ^= state << 17;
}

int main(int count, char **arguments) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* for gcore, where Yama is on */
    for (long left = atol(arguments[count - 1]) << 20; left > 0;) {
        size_t words = 3 + next() % 63 * 2;
        uint64_t *block = kept = malloc(8 * words);
        for (size_t n = 0; n < words; n++) block[n] = next();
        left -= 8 * words + 8;
    }
    char *last = kept = malloc(1000), byte;
    if (read(0, last + 100, 900) <= 0) return 1;
    free(kept);
    return write(1, "ready\n", 6) != 6 || read(0, &byte, 1) < 0;
}
