/* Leaves ARGV[1] fibres waiting inside libcrypto. Then, for each number on its input, times that many calls. */
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/stack.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <ucontext.h>

enum { STACK = 1 << 16 };

static ucontext_t top, *current;
static int waiting;

static void wait_for_ever(void *item) {
    waiting++;
    swapcontext(current, &top);
}

static void call_and_wait(void) {
    OPENSSL_STACK *list = OPENSSL_sk_new_null();
    OPENSSL_sk_push(list, list);
    OPENSSL_sk_pop_free(list, wait_for_ever);
}

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int count, char **words) {
    static unsigned char key[32], text[128], tag[32];
    for (int n = 0; n < atoi(words[1]); n++) {
        getcontext(current = malloc(sizeof *current));
        current->uc_stack = (stack_t){.ss_sp = malloc(STACK), .ss_size = STACK};
        makecontext(current, call_and_wait, 0);
        swapcontext(&top, current);
    }
    if (waiting != atoi(words[1])) return 1;
    for (int times; scanf("%d", &times) == 1; fflush(stdout)) {
        double start = nanoseconds();
        for (int n = 0; n < times; n++)
            if (!HMAC(EVP_sha256(), key, sizeof key, text, sizeof text, tag, NULL)) return 1;
        printf("%f\n", (nanoseconds() - start) / times);
    }
}
