/* `pkcs11 MODULE sign|encrypt` reads a number of jobs from each line, and prints the CPU nanoseconds of one. */
#include <dlfcn.h>
#include <p11-kit/pkcs11.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define MUST(call) if (module->call) return fprintf(stderr, "%s failed\n", #call), 1

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int count, char **words) {
    CK_FUNCTION_LIST *module;
    ((CK_C_GetFunctionList)dlsym(dlopen(words[1], RTLD_NOW), "C_GetFunctionList"))(&module);
    CK_SLOT_ID slots[8];
    CK_ULONG length = 8, key_bytes = 32;
    CK_SESSION_HANDLE session;
    CK_OBJECT_HANDLE public, private, secret;
    unsigned char pin[] = "1234", label[32], data[1024] = {0}, output[1024];
    unsigned char p256[] = {6, 8, 0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 7};
    MUST(C_Initialize(NULL));
    MUST(C_GetSlotList(CK_TRUE, slots, &length));
    MUST(C_InitToken(slots[0], pin, 4, memset(label, ' ', sizeof label)));
    MUST(C_OpenSession(slots[0], CKF_SERIAL_SESSION | CKF_RW_SESSION, NULL, NULL, &session));
    MUST(C_Login(session, CKU_SO, pin, 4));
    MUST(C_InitPIN(session, pin, 4));
    MUST(C_Logout(session));
    MUST(C_Login(session, CKU_USER, pin, 4));
    CK_ATTRIBUTE curve = {CKA_EC_PARAMS, p256, sizeof p256}, size = {CKA_VALUE_LEN, &key_bytes, sizeof key_bytes};
    CK_ATTRIBUTE signs = {CKA_SIGN, &(CK_BBOOL){CK_TRUE}, 1};
    MUST(C_GenerateKeyPair(session, &(CK_MECHANISM){CKM_EC_KEY_PAIR_GEN}, &curve, 1, &signs, 1, &public, &private));
    MUST(C_GenerateKey(session, &(CK_MECHANISM){CKM_AES_KEY_GEN}, &size, 1, &secret));

    for (int times; scanf("%d", &times) == 1; fflush(stdout)) {
        double start = nanoseconds();
        for (int n = 0; n < times; n++) {
            length = sizeof output;
            if (!strcmp(words[2], "sign")) {
                MUST(C_SignInit(session, &(CK_MECHANISM){CKM_ECDSA}, private));
                MUST(C_Sign(session, data, 32, output, &length));
            } else {
                MUST(C_EncryptInit(session, &(CK_MECHANISM){CKM_AES_ECB}, secret));
                MUST(C_Encrypt(session, data, sizeof data, output, &length));
            }
        }
        printf("%f\n", (nanoseconds() - start) / times);
    }
}
