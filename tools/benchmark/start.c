/* A program that ends at once, or with an argument prints its maps. It is padded with PADDING bytes. */
#include <fcntl.h>
#include <unistd.h>

const char padding[PADDING] = {1};

int main(int count, char **words) {
    char text[4096];
    int maps = count > 1 ? open("/proc/self/maps", O_RDONLY) : -1;
    for (ssize_t size; maps >= 0 && (size = read(maps, text, sizeof text)) > 0;)
        if (write(STDOUT_FILENO, text, size) != size) return 1;
    return 0;
}
