/* service [ask | once]: a server on the socket ./socket, whose child mixes the key of ./key for each client.
   The file ./starts gains a byte at each start. While ./fault-N exists, start N has the fault that it names. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define KEY 32

int mix(const unsigned char *key);

static struct sockaddr_un address = {AF_UNIX, "socket"};
static unsigned char key[KEY];
static char fault[16];

static int work(int source) {
    if (read(source, key, KEY) != KEY) exit(3);
    int result = mix(key);
    if (strcmp(fault, "leak")) explicit_bzero(key, KEY);
    return result;
}

static int ask(void) {
    char answer = 0;
    int server = socket(AF_UNIX, SOCK_STREAM, 0);
    return connect(server, (void *)&address, sizeof address) || read(server, &answer, 1) != 1 || answer != 'y';
}

int main(int count, char **words) {
    char name[32];
    if (count > 1 && !strcmp(words[1], "ask")) return ask();
    int starts = open("starts", O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (write(starts, ".", 1) != 1) return 3;
    sprintf(name, "fault-%ld", lseek(starts, 0, SEEK_CUR));
    if (read(open(name, O_RDONLY), fault, sizeof fault - 1) > 0 && !strcmp(fault, "crash") && !fork()) abort();
    if (count > 1) _exit(work(0) & 0);
    usleep(150000); /* so that the first client comes too early */
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    unlink(address.sun_path);
    if (bind(listener, (void *)&address, sizeof address) || listen(listener, 1)) return 3;
    if (fork()) return 0; /* as a daemon does */
    for (;;) {
        int client = accept(listener, NULL, NULL);
        work(open("key", O_RDONLY));
        if (write(client, strcmp(fault, "wrong") ? "y" : "n", 1) != 1 || close(client)) return 3;
    }
}
