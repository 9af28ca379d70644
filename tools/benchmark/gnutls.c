/* As handshake.c, with GnuTLS. */
#include <errno.h>
#include <gnutls/gnutls.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { REQUEST = 16384, PIPE = 1 << 16 };

/* Not left to the system's settings: a slow curve there would hide the cost that is measured. */
#define PRIORITIES "NORMAL:-VERS-ALL:+VERS-TLS1.3:-GROUP-ALL:+GROUP-X25519:-CIPHER-ALL:+AES-256-GCM"

struct pipe {
    size_t start, end;
    char bytes[PIPE];
};

static gnutls_priority_t priorities;

static void require(int is_right, const char *step) {
    if (!is_right) fprintf(stderr, "GnuTLS failed at %s\n", step), exit(1);
}

static ssize_t push(gnutls_transport_ptr_t to, const void *bytes, size_t size) {
    struct pipe *pipe = to;
    require(size <= PIPE - pipe->end, "a write to a full pipe");
    memcpy(pipe->bytes + pipe->end, bytes, size);
    pipe->end += size;
    return size;
}

static ssize_t pull(gnutls_transport_ptr_t from, void *bytes, size_t size) {
    struct pipe *pipe = from;
    if (pipe->start == pipe->end) return errno = EAGAIN, -1;
    if (size > pipe->end - pipe->start) size = pipe->end - pipe->start;
    memcpy(bytes, pipe->bytes + pipe->start, size);
    pipe->start += size;
    return size;
}

static gnutls_session_t open_end(unsigned role, gnutls_certificate_credentials_t keys, struct pipe *in, struct pipe *out) {
    gnutls_session_t session;
    require(!gnutls_init(&session, role | GNUTLS_NONBLOCK) && !gnutls_priority_set(session, priorities), "the start");
    require(!gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, keys), "the credentials");
    in->start = in->end = 0;
    gnutls_transport_set_ptr2(session, in, out);
    gnutls_transport_set_pull_function(session, pull);
    gnutls_transport_set_push_function(session, push);
    gnutls_handshake_set_timeout(session, 0);
    return session;
}

static void connect_once(gnutls_certificate_credentials_t trusted, gnutls_certificate_credentials_t own) {
    static char request[REQUEST], received[REQUEST];
    static struct pipe up, down;
    gnutls_session_t client = open_end(GNUTLS_CLIENT, trusted, &down, &up), server = open_end(GNUTLS_SERVER, own, &up, &down);
    gnutls_session_set_verify_cert(client, "localhost", 0);
    require(gnutls_handshake(client) == GNUTLS_E_AGAIN && gnutls_handshake(server) == GNUTLS_E_AGAIN, "the hellos");
    require(!gnutls_handshake(client) && !gnutls_handshake(server), "the handshake");
    require(gnutls_protocol_get_version(client) == GNUTLS_TLS1_3, "the version");
    require(gnutls_record_send(client, request, REQUEST) == REQUEST, "the request");
    require(gnutls_record_recv(server, received, REQUEST) == REQUEST, "the request's receipt");
    require(gnutls_record_send(server, "ok", 2) == 2 && gnutls_record_recv(client, received, 2) == 2, "the answer");
    gnutls_deinit(client), gnutls_deinit(server);
}

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int count, char **words) {
    gnutls_certificate_credentials_t trusted, own;
    require(count == 3 && !gnutls_priority_init(&priorities, PRIORITIES, NULL), "the priorities");
    require(!gnutls_certificate_allocate_credentials(&trusted) && !gnutls_certificate_allocate_credentials(&own), "memory");
    require(gnutls_certificate_set_x509_key_file(own, words[1], words[2], GNUTLS_X509_FMT_PEM) >= 0, "the key");
    require(gnutls_certificate_set_x509_trust_file(trusted, words[1], GNUTLS_X509_FMT_PEM) == 1, "the certificate");
    for (int times; scanf("%d", &times) == 1; fflush(stdout)) {
        double start = nanoseconds();
        for (int n = 0; n < times; n++) connect_once(trusted, own);
        printf("%f\n", (nanoseconds() - start) / times);
    }
}
