// exchange ALGORITHM [show]: one key exchange from a fixed seed, by a caller that clears its own buffers.
#include <oqs/oqs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void fixed_bytes(uint8_t *bytes, size_t count) {
    static uint64_t state = 1;
    while (count--)
        *bytes++ = (uint8_t)((state = state * 6364136223846793005u + 1442695040888963407u) >> 56);
}

int main(int count, char **arguments) {
    OQS_init();
    OQS_randombytes_custom_algorithm(fixed_bytes);
    OQS_KEM *kem = OQS_KEM_new(arguments[1]);
    if (!kem)
        return 2;
    size_t size = kem->length_shared_secret;
    uint8_t *public = malloc(kem->length_public_key), *private = malloc(kem->length_secret_key);
    uint8_t *ciphertext = malloc(kem->length_ciphertext), *ours = malloc(size), *theirs = malloc(size);
    if (OQS_KEM_keypair(kem, public, private) || OQS_KEM_encaps(kem, ciphertext, theirs, public) ||
        OQS_KEM_decaps(kem, ours, ciphertext, private))
        return 3;
    int differs = 0;
    for (size_t at = 0; at < size; at++) {
        differs |= ((volatile uint8_t *)ours)[at] != theirs[at];
        if (count > 2)
            printf("%02x", ours[at]);
    }
    OQS_MEM_secure_free(ours, size), OQS_MEM_secure_free(theirs, size);
    OQS_MEM_secure_free(private, kem->length_secret_key);
    fflush(stdout);
    _exit(differs); // exit's own work could overwrite what the library left
}
