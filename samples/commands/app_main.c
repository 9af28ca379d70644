/* `app_main [MODULE]` encrypts with the library that it is linked to, or with one that it opens, and waits. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int vendor_encrypt(void) __attribute__((weak));

int main(int count, char **words) {
    int (*encrypt)(void) = vendor_encrypt;
    if (count > 1) {
        void *module = dlopen(words[1], RTLD_LAZY);
        if (!module) return fputs(dlerror(), stderr), 1;
        encrypt = (int (*)(void))dlsym(module, "vendor_encrypt");
    }
    int version = encrypt();
    if (getenv("EXPECT_VERSION") && version != atoi(getenv("EXPECT_VERSION"))) return 2;
    Dl_info place;
    if (getenv("EXPECT_PLACE") && (!dladdr(encrypt, &place) || strcmp(place.dli_fname, getenv("EXPECT_PLACE"))))
        return 3;
    char byte;
    return write(1, "done\n", 5) != 5 || read(0, &byte, 1);
}
