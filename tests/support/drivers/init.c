/* The first process of a guest. /command holds a folder, then settings, then a command, each ended by a zero byte. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

int main(void) {
    static char text[8192], *words[64];
    int count = 0, status = -1;
    long size = read(open("/command", O_RDONLY), text, sizeof text);
    for (char *word = text + strlen(text) + 1; word < text + size; word += strlen(word) + 1) {
        if (!count && word[0] != '/') putenv(word);
        else words[count++] = word;
    }
    mount("proc", "/proc", "proc", 0, NULL);
    dprintf(1, "@start\n");
    if (!chdir(text) && !fork()) execv(words[0], words), _exit(127);
    wait(&status);
    dprintf(1, "@status %d\n", status), tcdrain(1);
    return reboot(RB_POWER_OFF);
}
