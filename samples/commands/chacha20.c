/* ChaCha20 (RFC 8439) as it is often written: correct, and careless of the copy of the key in its frame. */
#include <stdint.h>
#include <string.h>

#define ROTATE(word, bits) ((word) << (bits) | (word) >> (32 - (bits)))

static void quarter_round(uint32_t *x, int a, int b, int c, int d) {
    x[a] += x[b], x[d] = ROTATE(x[d] ^ x[a], 16);
    x[c] += x[d], x[b] = ROTATE(x[b] ^ x[c], 12);
    x[a] += x[b], x[d] = ROTATE(x[d] ^ x[a], 8);
    x[c] += x[d], x[b] = ROTATE(x[b] ^ x[c], 7);
}

static void block(uint32_t x[16], const uint32_t state[16]) {
    memcpy(x, state, 64);
    for (int round = 0; round < 10; round++) {
        for (int n = 0; n < 4; n++) quarter_round(x, n, 4 + n, 8 + n, 12 + n);
        for (int n = 0; n < 4; n++) quarter_round(x, n, 4 + (n + 1) % 4, 8 + (n + 2) % 4, 12 + (n + 3) % 4);
    }
    for (int n = 0; n < 16; n++) x[n] += state[n];
}

int chacha20_xor(uint8_t *out, const uint8_t *in, uint64_t length, const uint8_t nonce[12], const uint8_t key[32]) {
    uint32_t state[16] = {0x61707865, 0x3320646e, 0x79622d32, 0x6b206574}, stream[16];
    memcpy(state + 4, key, 32);
    memcpy(state + 13, nonce, 12);
    for (uint64_t at = 0; at < length; at++) {
        if (at % 64 == 0) block(stream, state), state[12]++;
        out[at] = in[at] ^ ((const uint8_t *)stream)[at % 64];
    }
    return 0;
}
