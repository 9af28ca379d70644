#include "output.h"

#include "memory.h"
#include "system.h"
#include "text.h"

bool write_text(int descriptor, const char *text) {
    while (*text) {
        long written = system_call(SYS_write, descriptor, (long)text, (long)text_length(text));
        if (written <= 0)
            return false;
        text += written;
    }
    return true;
}

void warn(const char *message) {
    char *line = JOIN(MESSAGE_PREFIX, message, "\n");
    for (char *letter = line; letter[1]; letter++)
        if (is_control(*letter))
            *letter = '?';
    write_text(STDERR_FILENO, line);
}

void fail(const char *message) {
    warn(message);
    exit_process(EXIT_LAUNCHER_FAILED);
}
