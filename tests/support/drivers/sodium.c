/* libsodium's operations with valid input, so that each runs to its full depth. */
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "residue.h"

/* The profile vouches for scalar results, so rax is left whole. */
#define CALL(function, ...) MEASURE(function, R_WORD)(__VA_ARGS__)
#define OK(function, ...) succeeded(#function, CALL(function, __VA_ARGS__))
enum { LONGEST = 5000, MEMORY = 1 << 16 };

static unsigned char key[64], nonce[32], message[LONGEST], sealed[LONGEST + 128], opened[LONGEST + 128];
static unsigned char public[64], secret[64], out[64];
static const size_t lengths[] = {1, 128, 1000, LONGEST};

static void succeeded(const char *name, int status) {
    if (status) fprintf(stderr, "%s failed\n", name), exit(1);
}

static void show(const unsigned char *bytes, size_t size) {
    unsigned long hash = 0;
    while (size--) hash = hash * 1099511628211u + bytes[size];
    printf("%lx\n", hash);
}

static void set_up(void) {
    CALL(sodium_init);
    for (int n = 0; n < LONGEST; n++) message[n] = n, key[n % 64] = 7 * n + 1, nonce[n % 32] = 3 * n;
}

#define EACH_LENGTH for (size_t n = 0, length; n < sizeof lengths / sizeof *lengths && (length = lengths[n], 1); n++)
#define STREAM(name) \
    OK(name##_xor, sealed, message, length, nonce, key), OK(name, opened, length, nonce, key), show(sealed, length)
#define AEAD(name) \
    OK(name##_encrypt, sealed, &size, message, length, key, 20, NULL, nonce, key), show(sealed, size), \
        OK(name##_decrypt, opened, &size, NULL, sealed, size, key, 20, nonce, key)
#define MAC(name) OK(name, out, message, length, key), show(out, 16), OK(name##_verify, out, message, length, key)

SCENARIO(symmetric) {
    unsigned long long size;
    set_up();
    EACH_LENGTH {
        STREAM(crypto_stream_chacha20), STREAM(crypto_stream_chacha20_ietf), STREAM(crypto_stream_xchacha20);
        STREAM(crypto_stream_salsa20), STREAM(crypto_stream_xsalsa20), STREAM(crypto_stream_salsa2012);
        AEAD(crypto_aead_chacha20poly1305), AEAD(crypto_aead_chacha20poly1305_ietf);
        AEAD(crypto_aead_xchacha20poly1305_ietf);
        if (crypto_aead_aes256gcm_is_available()) AEAD(crypto_aead_aes256gcm);
        MAC(crypto_onetimeauth), MAC(crypto_auth), MAC(crypto_auth_hmacsha256), MAC(crypto_auth_hmacsha512);
        OK(crypto_secretbox_easy, sealed, message, length, nonce, key), show(sealed, length + 16);
        OK(crypto_secretbox_open_easy, opened, sealed, length + 16, nonce, key);
        OK(crypto_generichash, out, 64, message, length, key, 32), show(out, 64);
        OK(crypto_hash_sha256, out, message, length), show(out, 32);
        OK(crypto_hash_sha512, out, message, length), show(out, 64);
        OK(crypto_shorthash, out, message, length, key), show(out, 8);

        crypto_secretstream_xchacha20poly1305_state stream;
        OK(crypto_secretstream_xchacha20poly1305_init_push, &stream, out, key);
        OK(crypto_secretstream_xchacha20poly1305_push, &stream, sealed, &size, message, length, NULL, 0, 3);
        OK(crypto_secretstream_xchacha20poly1305_init_pull, &stream, out, key);
        OK(crypto_secretstream_xchacha20poly1305_pull, &stream, opened, &size, NULL, sealed, size, NULL, 0);
        show(opened, size);
    }
    OK(crypto_kdf_derive_from_key, out, 64, 7, "context!", key), show(out, 64);
}

SCENARIO(public_key) {
    unsigned char point[32];
    set_up();
    OK(crypto_box_seed_keypair, public, secret, key), show(public, 32);
    OK(crypto_scalarmult, out, key, public), show(out, 32);
    OK(crypto_box_easy, sealed, message, 300, nonce, public, secret), show(sealed, 316);
    OK(crypto_box_open_easy, opened, sealed, 316, nonce, public, secret);
    OK(crypto_box_seal, sealed, message, 300, public);
    OK(crypto_box_seal_open, opened, sealed, 300 + crypto_box_SEALBYTES, public, secret), show(opened, 300);
    OK(crypto_kx_client_session_keys, out, out + 32, public, secret, public), show(out, 64);

    OK(crypto_sign_seed_keypair, public, secret, key), show(public, 32);
    OK(crypto_sign_detached, out, NULL, message, 300, secret), show(out, 64);
    OK(crypto_sign_verify_detached, out, message, 300, public);
    OK(crypto_sign, sealed, NULL, message, 300, secret);
    OK(crypto_sign_open, opened, NULL, sealed, 364, public);
    OK(crypto_sign_ed25519_pk_to_curve25519, out, public), show(out, 32);
    OK(crypto_scalarmult_ed25519, out, key, public), show(out, 32);
    OK(crypto_core_ed25519_add, out, public, public), show(out, 32);
    OK(crypto_core_ristretto255_from_hash, point, key);
    OK(crypto_scalarmult_ristretto255, out, key, point), show(out, 32);
}

SCENARIO(passwords) {
    char stored[128];
    set_up();
    for (int algorithm = crypto_pwhash_ALG_ARGON2I13; algorithm <= crypto_pwhash_ALG_ARGON2ID13; algorithm++) {
        OK(crypto_pwhash, out, 64, "password", 8, nonce, 3, MEMORY, algorithm), show(out, 64);
        OK(crypto_pwhash_str_alg, stored, "password", 8, 3, MEMORY, algorithm);
        OK(crypto_pwhash_str_verify, stored, "password", 8);
        OK(crypto_pwhash_str_needs_rehash, stored, 3, MEMORY);
    }
    OK(crypto_pwhash_scryptsalsa208sha256_ll, key, 8, nonce, 8, 16, 2, 2, out, 64), show(out, 64);
    OK(crypto_pwhash_scryptsalsa208sha256_str, stored, "password", 8, 32768, MEMORY);
    OK(crypto_pwhash_scryptsalsa208sha256_str_verify, stored, "password", 8);
}

SCENARIO(memory) {
    set_up();
    void *guarded = CALL(sodium_malloc, 100);
    OK(sodium_mprotect_readonly, guarded);
    CALL(sodium_free, guarded);
    CALL(randombytes_buf, out, 64);
    CALL(randombytes_buf_deterministic, opened, 1000, key), show(opened, 1000);
}
