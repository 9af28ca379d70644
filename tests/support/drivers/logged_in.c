/* `logged_in MODULE read|stop` makes a token, logs in, loads an AES key and starts to encrypt with it.
   It then reads each copy of the key in the process, or stops for a debugger to dump it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <p11-kit/pkcs11.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "try_read.h"

#define MUST(call) if (module->call) return printf("%s failed\n", #call), 1
enum { KEY_BYTES = 32, PAGE = 4096 };

/* Worked out anew each time, so that this program holds no copy. */
static unsigned char key_byte(volatile int n) { return n * n * 7 + n * 59 + 3; }

/* /proc/self/mem pays no heed to protection keys, so it shows where the copies are. */
static void read_copies(void) {
    static unsigned char page[PAGE];
    char line[512], access[8];
    int memory = open("/proc/self/mem", O_RDONLY);
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char *at, *end; fgets(line, sizeof line, maps) && sscanf(line, "%p-%p %s", &at, &end, access) == 3;)
        for (; access[1] == 'w' && at < end; at += PAGE) {
            if (pread(memory, page, PAGE, (off_t)at) != PAGE) continue;
            for (int start = 0, n; start <= PAGE - KEY_BYTES; start += 8) {
                for (n = 0; n < KEY_BYTES && page[start + n] == key_byte(n);) n++;
                if (n == KEY_BYTES) puts(try_read(at + start));
            }
            explicit_bzero(page, PAGE);
        }
}

int main(int count, char **words) {
    CK_FUNCTION_LIST *module;
    ((CK_C_GetFunctionList)dlsym(dlopen(words[1], RTLD_NOW), "C_GetFunctionList"))(&module);
    CK_SLOT_ID slots[8];
    CK_ULONG length = 8;
    CK_SESSION_HANDLE session;
    CK_OBJECT_HANDLE handle;
    unsigned char pin[] = "1234", label[32], key[KEY_BYTES], block[16] = {0};
    MUST(C_Initialize(NULL));
    MUST(C_GetSlotList(CK_TRUE, slots, &length));
    MUST(C_InitToken(slots[0], pin, 4, memset(label, ' ', sizeof label)));
    MUST(C_OpenSession(slots[0], CKF_SERIAL_SESSION | CKF_RW_SESSION, NULL, NULL, &session));
    MUST(C_Login(session, CKU_SO, pin, 4));
    MUST(C_InitPIN(session, pin, 4));
    MUST(C_Logout(session));
    MUST(C_Login(session, CKU_USER, pin, 4));

    CK_OBJECT_CLASS class = CKO_SECRET_KEY;
    CK_KEY_TYPE type = CKK_AES;
    CK_ATTRIBUTE template[] = {{CKA_CLASS, &class, sizeof class}, {CKA_KEY_TYPE, &type, sizeof type},
                               {CKA_VALUE, key, sizeof key}};
    for (int n = 0; n < KEY_BYTES; n++) key[n] = key_byte(n);
    MUST(C_CreateObject(session, template, 3, &handle));
    explicit_bzero(key, sizeof key);
    MUST(C_EncryptInit(session, &(CK_MECHANISM){CKM_AES_ECB}, handle));

    catch_faults();
    if (!strcmp(words[2], "read")) read_copies();
    else raise(SIGTRAP);
    MUST(C_Encrypt(session, block, sizeof block, block, (length = sizeof block, &length)));
    printf("%02x%02x%02x%02x\n", block[0], block[1], block[2], block[3]);
    MUST(C_Finalize(NULL));
}
