/* Uses the secret with libsodium in its first thread, wipes its own copies, and waits for its input to end. */
#include <sodium.h>
#include <stdint.h>
#include <unistd.h>

static volatile uint64_t masked = ~0x5EC2E7D1C0DEF00DULL;
static uint64_t words[4];
static unsigned char message[600], sealed[700], nonce[24], public[32], secret[64];

int main(void) {
    unsigned char *key = (unsigned char *)words;
    char rest;
    if (sodium_init() < 0) return 1;
    for (int n = 0; n < 4; n++) ((volatile uint64_t *)words)[n] = ~masked;
    crypto_sign_seed_keypair(public, secret, key);
    crypto_sign_detached(sealed, NULL, message, sizeof message, secret);
    if (crypto_sign_verify_detached(sealed, message, sizeof message, public)) return 2;
    crypto_scalarmult_base(public, key);
    crypto_auth_hmacsha256(sealed, message, sizeof message, key);
    crypto_secretbox_easy(sealed, message, sizeof message, nonce, key);
    if (crypto_secretbox_open_easy(message, sealed, sizeof message + 16, nonce, key)) return 3;
    crypto_stream_chacha20_ietf_xor(sealed, message, sizeof message, nonce, key);
    sodium_memzero(secret, sizeof secret);
    sodium_memzero(words, sizeof words);
    return write(1, "done\n", 5) != 5 || read(0, &rest, 1);
}
