/* Times calls without an interpreter between them. */
#include <stdint.h>
#include <x86intrin.h>

/* A callee ignores the arguments that it does not take, so one prototype serves every case. */
typedef uint64_t word;
typedef word (*function)(word, word, word, word, word, word, word, word, word);

static word now(void)
{
    _mm_lfence();
    word ticks = __rdtsc();
    _mm_lfence();
    return ticks;
}

__attribute__((noinline)) static word batch(function call, const word *a, word calls)
{
    word start = now();
    while (calls--)
        call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
    return now() - start;
}

/* The first batch takes the caches and the branch predictor back from whichever copy had the last turn. */
word time_calls(function call, const word *arguments, word calls)
{
    batch(call, arguments, calls);
    return batch(call, arguments, calls);
}
