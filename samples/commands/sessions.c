/* sessions STEP...: gives random keys to libcrypto or libsodium, which it opens only now, as a host of plug-ins would. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEY 32
#define THREADS 4
#define KEYS_EACH 25

static void *crypto;
#define CALL(name, ...) ((void *(*)())dlsym(crypto, #name))(__VA_ARGS__)

static unsigned char *new_key(void) {
    unsigned char *block = malloc(3 * KEY); /* the allocator overwrites the start of a freed block */
    if (getrandom(block + KEY, KEY, 0) != KEY) _exit(3);
    return block + KEY;
}

static void destroy(unsigned char *key) {
    explicit_bzero(key, KEY);
    free(key - KEY);
}

/* In two calls, as OpenSSH does it, so that the key's size is known only from the context. */
static void *keyed(const unsigned char *key) {
    void *context = CALL(EVP_CIPHER_CTX_new);
    if (!CALL(EVP_CipherInit, context, CALL(EVP_aes_256_ctr), NULL, NULL, 1)) _exit(3);
    if (!CALL(EVP_CipherInit, context, NULL, key, NULL, -1)) _exit(3);
    return context;
}

static void *tidy(void *count) {
    for (long n = 0; n < (long)count; n++) {
        unsigned char *key = new_key();
        CALL(EVP_CIPHER_CTX_free, keyed(key));
        destroy(key);
    }
    return NULL;
}

static void careless(void) {
    unsigned char *key = new_key();
    CALL(EVP_CIPHER_CTX_free, keyed(key));
    free(key - KEY);
}

/* The key is its ninth argument, and so on the stack. */
static void seal(const unsigned char *key) {
    unsigned char sealed[32], nonce[12] = {0};
    void *sodium = dlopen("libsodium.so.23", RTLD_NOW);
    int (*encrypt)() = dlsym(sodium, "crypto_aead_chacha20poly1305_ietf_encrypt");
    if (encrypt(sealed, NULL, "message", 7ULL, NULL, 0ULL, NULL, nonce, key)) _exit(3);
    dlclose(sodium);
}

int main(int count, char **steps) {
    crypto = dlopen("libcrypto.so.3", RTLD_NOW);
    for (int n = 1; n < count; n++) {
        unsigned char *key = new_key();
        pthread_t threads[THREADS];
        if (!strcmp(steps[n], "tidy")) tidy((void *)1);
        if (!strcmp(steps[n], "careless")) careless();
        if (!strcmp(steps[n], "open")) keyed(key);
        if (!strcmp(steps[n], "forgotten")) CALL(EVP_CIPHER_CTX_free, keyed(key));
        if (!strcmp(steps[n], "reset")) CALL(EVP_CIPHER_CTX_reset, keyed(key)), destroy(key);
        if (!strcmp(steps[n], "kept")) seal(key);
        if (!strcmp(steps[n], "dropped")) seal(key), free(key - KEY);
        if (!strcmp(steps[n], "child") && (fork() ? wait(NULL) < 0 : (careless(), 1))) _exit(0);
        if (!strcmp(steps[n], "daemon") && (fork() || (read(0, key, 1), tidy((void *)1), write(1, "went on\n", 8)))) _exit(0);
        for (int t = 0; t < 2 * THREADS && !strcmp(steps[n], "threads"); t++) {
            if (t < THREADS) pthread_create(&threads[t], NULL, tidy, (void *)KEYS_EACH);
            else pthread_join(threads[t - THREADS], NULL);
        }
    }
    _exit(0);
}
