/* For each number on its input, makes that many TLS 1.3 connections in memory and prints the CPU time they took. */
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { REQUEST = 16384, PIPE = 1 << 16 };

static void require(int is_right) {
    if (!is_right) ERR_print_errors_fp(stderr), exit(1);
}

static void connect_once(SSL_CTX *client_context, SSL_CTX *server_context) {
    static char request[REQUEST], received[REQUEST];
    SSL *client = SSL_new(client_context), *server = SSL_new(server_context);
    BIO *client_end, *server_end;
    require(client && server && BIO_new_bio_pair(&client_end, PIPE, &server_end, PIPE));
    SSL_set_bio(client, client_end, client_end), SSL_set_bio(server, server_end, server_end);
    require(SSL_connect(client) < 0 && SSL_accept(server) < 0 && SSL_connect(client) == 1 && SSL_accept(server) == 1);
    require(SSL_version(client) == TLS1_3_VERSION);
    require(SSL_write(client, request, REQUEST) == REQUEST && SSL_read(server, received, REQUEST) == REQUEST);
    require(SSL_write(server, "ok", 2) == 2 && SSL_read(client, received, 2) == 2);
    SSL_free(client), SSL_free(server);
}

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int count, char **words) {
    SSL_CTX *client = SSL_CTX_new(TLS_client_method()), *server = SSL_CTX_new(TLS_server_method());
    require(count == 3 && SSL_CTX_use_certificate_file(server, words[1], SSL_FILETYPE_PEM) == 1);
    require(SSL_CTX_use_PrivateKey_file(server, words[2], SSL_FILETYPE_PEM) == 1);
    require(SSL_CTX_load_verify_file(client, words[1]) == 1);
    SSL_CTX_set_verify(client, SSL_VERIFY_PEER, NULL);
    /* Not left to openssl.cnf: a slow curve there would hide the cost that is measured. */
    require(SSL_CTX_set1_groups_list(client, "X25519") && SSL_CTX_set1_groups_list(server, "X25519"));
    for (int times; scanf("%d", &times) == 1; fflush(stdout)) {
        double start = nanoseconds();
        for (int n = 0; n < times; n++) connect_once(client, server);
        printf("%f\n", (nanoseconds() - start) / times);
    }
}
