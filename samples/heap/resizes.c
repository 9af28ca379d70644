/* Grows and shrinks blocks on both sides of 4 KiB. */
#include <stdlib.h>
#include <string.h>

char *resize(void) {
    static const int sizes[] = {1000, 1100, 700, 9000, 9500, 12000, 13400, 8000, 8100, 30};
    char *block = 0, *copies = calloc(10, 16000);
    for (int n = 0; n < 10; n++) memset(block = realloc(block, sizes[n]), n + 1, sizes[n]);
    return memset(realloc(realloc(copies, 150000), 155000), 1, 9), block;
}
