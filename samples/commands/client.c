/* `client KEYFILE` loads a key in one function, uses it with libsodium, and then reads it as a bug would. */
#include <fcntl.h>
#include <pthread.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "try_read.h"

struct keys {
    unsigned char *master, *derived;
};

/* Harden the program with `--entry load_keys`. It reads with `read`, since a FILE's buffer would not be protected. */
__attribute__((noipa)) int load_keys(struct keys *keys, const char *path, ...) {
    va_list rest;
    va_start(rest, path);
    long number = 0;
    for (long part; (part = va_arg(rest, long));) number = 10 * number + part;
    va_end(rest);
    int file = open(path, O_RDONLY);
    keys->master = malloc(crypto_kdf_KEYBYTES);
    keys->derived = sodium_malloc(crypto_auth_KEYBYTES);
    if (read(file, keys->master, crypto_kdf_KEYBYTES) != crypto_kdf_KEYBYTES) return -1;
    close(file);
    return crypto_kdf_derive_from_key(keys->derived, crypto_auth_KEYBYTES, number, "a sample", keys->master);
}

static struct keys keys;
static pthread_barrier_t loaded;

static void *pry(void *who) {
    printf("%s: %s %s\n", (char *)who, try_read(keys.master), try_read(keys.derived));
    return NULL;
}

static void *wait_and_pry(void *who) { return pthread_barrier_wait(&loaded), pry(who); }

int main(int count, char **words) {
    unsigned char tag[crypto_auth_BYTES];
    char text[2 * sizeof tag + 1];
    pthread_t thread;
    catch_faults();
    pthread_barrier_init(&loaded, NULL, 2), pthread_create(&thread, NULL, wait_and_pry, "an older thread");
    if (sodium_init() < 0 || load_keys(&keys, words[1], 1L, 2L, 3L, 4L, 5L, 6L, 7L, 0L)) return 1;
    crypto_auth(tag, (const unsigned char *)"message", 7, keys.derived);
    puts(sodium_bin2hex(text, sizeof text, tag, sizeof tag));
    pthread_barrier_wait(&loaded), pthread_join(thread, NULL);
    pthread_create(&thread, NULL, pry, "a newer thread"), pthread_join(thread, NULL);
    pry("main");
    free(keys.master), sodium_free(keys.derived);
}
