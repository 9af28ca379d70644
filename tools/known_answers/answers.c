/* Answers each line of standard input with OpenSSL. questions.py describes the lines. */
#include <openssl/evp.h>
#include <openssl/x509.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(condition) ((condition) ? 0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1), 0))
enum { LONGEST = 1 << 15, TAG = 16 };

typedef struct { unsigned char bytes[LONGEST]; size_t size; } Field;
static Field fields[3], answer;

static void seal(const char *name, Field *key, Field *nonce, Field *text) {
    static unsigned char opened[LONGEST];
    EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
    unsigned char *tag = answer.bytes + text->size;
    for (int seals = 1, size; seals >= 0; seals--) {
        MUST(EVP_CipherInit(context, EVP_get_cipherbyname(name), key->bytes, nonce->bytes, seals));
        MUST(EVP_CipherUpdate(context, NULL, &size, nonce->bytes, nonce->size));
        MUST(EVP_CipherUpdate(context, seals ? answer.bytes : opened, &size, seals ? text->bytes : answer.bytes, text->size));
        MUST(seals || EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, TAG, tag));
        MUST(EVP_CipherFinal(context, opened + text->size, &size));
        MUST(!seals || EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, TAG, tag));
    }
    MUST(!memcmp(opened, text->bytes, text->size));
    answer.size = text->size + TAG;
    EVP_CIPHER_CTX_free(context);
}

static void sign(const char *digest, Field *stored, Field *text, Field *known) {
    const unsigned char *at = stored->bytes;
    EVP_PKEY *key = d2i_AutoPrivateKey(NULL, &at, stored->size);
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    for (int skipped = 0; known && skipped < 2; skipped++) {
        MUST(EVP_DigestVerifyInit_ex(context, NULL, digest, NULL, NULL, key, NULL));
        MUST(EVP_DigestVerify(context, known->bytes, known->size, text->bytes + skipped, text->size - skipped) == !skipped);
        EVP_MD_CTX_reset(context);
    }
    answer.size = LONGEST;
    MUST(EVP_DigestSignInit_ex(context, NULL, digest, NULL, NULL, key, NULL));
    MUST(EVP_DigestSign(context, answer.bytes, &answer.size, text->bytes, text->size));
    EVP_MD_CTX_free(context), EVP_PKEY_free(key);
}

static void agree(const char *curve, Field *point) {
    EVP_PKEY *own = EVP_PKEY_Q_keygen(NULL, NULL, *curve == 'P' ? "EC" : curve, curve), *peer = EVP_PKEY_new();
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(own, NULL);
    size_t size = LONGEST / 2;
    MUST(EVP_PKEY_copy_parameters(peer, own) && EVP_PKEY_set1_encoded_public_key(peer, point->bytes, point->size));
    MUST(EVP_PKEY_get_octet_string_param(own, "encoded-pub-key", answer.bytes, size, &answer.size));
    MUST(EVP_PKEY_derive_init(context) > 0 && EVP_PKEY_derive_set_peer(context, peer) > 0);
    MUST(EVP_PKEY_derive(context, answer.bytes + answer.size, &size) > 0);
    answer.size += size;
    EVP_PKEY_CTX_free(context), EVP_PKEY_free(own), EVP_PKEY_free(peer);
}

int main(void) {
    static char line[4 * LONGEST];
    while (fgets(line, sizeof line, stdin)) {
        char *rest = line, *name = strsep(&rest, " ");
        for (Field *field = fields; rest && field < fields + 3; field++)
            MUST(OPENSSL_hexstr2buf_ex(field->bytes, LONGEST, &field->size, strsep(&rest, " \n"), 0));
        if (!strcmp(name, "RSA")) sign("SHA256", fields, fields + 1, NULL);
        else if (!strncmp(name, "ECDSA-", 6)) sign(name + 6, fields, fields + 1, fields + 2);
        else if (*name == 'P' || *name == 'X') agree(name, fields);
        else seal(name, fields, fields + 1, fields + 2);
        for (size_t at = 0; at < answer.size; at++) printf("%02x", answer.bytes[at]);
        putchar('\n');
    }
}
