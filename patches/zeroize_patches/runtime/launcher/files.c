#include "files.h"

#include "memory.h"
#include "system.h"
#include "text.h"

enum { MOST_LINKS = 40 };     // the kernel's limit
enum { CHUNK_BYTES = 32768 }; // two chunks stay in the processor's cache

static bool find_regular(const char *path, struct stat *status) {
    status->st_mode = 0;
    status->st_dev = status->st_ino = 0;
    return system_call(SYS_stat, (long)path, (long)status, 0) == 0 && (status->st_mode & S_IFMT) == S_IFREG;
}

static long open_regular(const char *path) {
    struct stat status;
    return find_regular(path, &status) ? system_call(SYS_open, (long)path, O_RDONLY, 0) : -ENOENT;
}

static void close_file(long file) {
    if (file >= 0)
        system_call(SYS_close, file, 0, 0);
}

// Gives fewer bytes only at the end of the file.
static long read_fully(long file, void *buffer, size_t size) {
    long done = 0;
    while (done < (long)size) {
        long count = system_call(SYS_read, file, (long)buffer + done, (long)size - done);
        if (count <= 0)
            return count < 0 ? count : done;
        done += count;
    }
    return done;
}

bool is_readable(const char *path) {
    return system_call(SYS_access, (long)path, R_OK, 0) == 0;
}

bool is_executable_file(const char *path) {
    struct stat status;
    return find_regular(path, &status) && system_call(SYS_access, (long)path, X_OK, 0) == 0;
}

bool is_same_file(const char *one, const char *other) {
    struct stat first, second;
    return find_regular(one, &first) && find_regular(other, &second) && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

static bool read_the_same(long one, long other) {
    uint64_t *first = allocate(CHUNK_BYTES), *second = allocate(CHUNK_BYTES);
    for (;;) {
        long count = read_fully(one, first, CHUNK_BYTES);
        if (count < 0 || count != read_fully(other, second, CHUNK_BYTES))
            return false;
        size_t words = (size_t)count / sizeof *first;
        uint64_t difference = 0;
        for (size_t at = 0; at < words; at++)
            difference |= first[at] ^ second[at];
        for (size_t at = words * sizeof *first; at < (size_t)count; at++)
            difference |= ((uint8_t *)first)[at] ^ ((uint8_t *)second)[at];
        if (difference || !count)
            return !difference;
    }
}

bool has_same_bytes(const char *one, const char *other) {
    long first = open_regular(one), second = open_regular(other);
    bool is_same = first >= 0 && second >= 0 && read_the_same(first, second);
    close_file(first);
    close_file(second);
    return is_same;
}

char *read_start(const char *path, size_t size) {
    char *start = allocate(size + 1);
    long file = open_regular(path);
    if (file >= 0 && read_fully(file, start, size) < 0)
        *start = '\0';
    close_file(file);
    return start;
}

const char *real_path(const char *path) {
    if (*path != '/') {
        char *here = allocate(PATH_MAX);
        if (system_call(SYS_getcwd, (long)here, PATH_MAX, 0) < 0 || *here != '/')
            return NULL;
        path = JOIN(here, "/", path);
    }
    const char *resolved = ""; // the root
    for (int links = 0; *path;) {
        const char *name = first_bytes(path, length_before(path, "/"));
        path += *name ? text_length(name) : 1;
        if (text_equals(name, "..") && *resolved)
            resolved = first_bytes(resolved, (size_t)(base_name(resolved) - 1 - resolved));
        if (!*name || text_equals(name, ".") || text_equals(name, ".."))
            continue;
        const char *next = JOIN(resolved, "/", name);
        char *target = allocate(PATH_MAX + 1);
        long length = system_call(SYS_readlink, (long)next, (long)target, PATH_MAX);
        if (length == -EINVAL) { // not a link
            resolved = next;
            continue;
        }
        if (length < 0 || ++links > MOST_LINKS)
            return NULL;
        if (*target == '/')
            resolved = "";
        path = JOIN(target, path);
    }
    return *resolved ? resolved : "/";
}
