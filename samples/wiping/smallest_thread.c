/* OpenSSL's first HMAC and its key generation, on a thread with the least stack that POSIX allows. */
#include <limits.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <pthread.h>
#include <stdio.h>

static unsigned char tag[32];
static EVP_PKEY *keys[3];

static void *work(void *unused) {
    HMAC(EVP_sha256(), "key", 3, (const unsigned char *)"text", 4, tag, NULL);
    keys[0] = EVP_PKEY_Q_keygen(NULL, NULL, "RSA", (size_t)2048);
    keys[1] = EVP_PKEY_Q_keygen(NULL, NULL, "EC", "P-256");
    keys[2] = EVP_PKEY_Q_keygen(NULL, NULL, "ED25519");
    return NULL;
}

int main(void) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN) || pthread_create(&thread, &attributes, work, NULL))
        return 1;
    pthread_join(thread, NULL);
    for (int n = 0; n < 3; n++) printf("%02x %d\n", tag[n], EVP_PKEY_get_bits(keys[n]));
}
