// An exception leaves a function of the program that holds the secret, and is caught outside the boundary.
#include <cstdint>
#include <unistd.h>

static volatile uint64_t masked = ~0x5EC2E7D1C0DEF00DULL;

extern "C" __attribute__((noinline)) void own_throws(int code) {
    volatile uint64_t key[2000];
    for (int n = 0; n < 4; n++) key[1000 + n] = ~masked;
    if (key[1000]) throw code;
}

int main(int count, char **) {
    char rest;
    try {
        own_throws(count);
    } catch (int code) {
        return code != count || write(1, "done\n", 5) != 5 || read(0, &rest, 1);
    }
    return 1;
}
