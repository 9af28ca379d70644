#include "files.h"

#include "bytes.h"
#include "memory.h"
#include "system.h"

enum { NANOSECONDS = 1000000000 };

static uint64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * NANOSECONDS + (uint64_t)time.tv_nsec;
}

struct identity identify(const char *path) {
    return identify_at(AT_FDCWD, path, 0);
}

struct identity identify_at(int folder, const char *path, int flags) {
    struct stat status;
    status.st_mode = 0;
    if (system_call_6(SYS_newfstatat, folder, (long)path, (long)&status, flags, 0, 0) || !S_ISREG(status.st_mode))
        return (struct identity){0};
    uint64_t changed = nanoseconds(status.st_ctim);
    bool is_stamped = changed % NANOSECONDS && changed != nanoseconds(status.st_mtim);
    return (struct identity){true, status.st_dev, status.st_ino, (uint64_t)status.st_size, changed, is_stamped};
}

static bool is_at(const struct identity *file, const char *path) {
    struct identity other = identify(path);
    return file->is_regular && other.is_regular && file->device == other.device && file->inode == other.inode;
}

bool is_known_file(const struct identity *file, const struct known_file *known) {
    return file->size == known->size && is_at(file, known->path);
}

bool is_same_file(const char *one, const char *other) {
    struct identity first = identify(one);
    return is_at(&first, other);
}

long open_file(const char *path) {
    return system_call(SYS_openat, AT_FDCWD, (long)path, O_RDONLY | O_CLOEXEC);
}

void close_file(long file) {
    if (file >= 0)
        system_call(SYS_close, file, 0, 0);
}

bool is_readable(const char *path) {
    long file = identify(path).is_regular ? open_file(path) : -ENOENT;
    close_file(file);
    return file >= 0;
}

bool is_executable_file(const char *path) {
    return identify(path).is_regular && system_call(SYS_access, (long)path, X_OK, 0) == 0;
}

static bool map_with(const char *path, int flags, struct mapped_file *file) {
    *file = (struct mapped_file){.descriptor = identify(path).is_regular ? open_file(path) : -ENOENT};
    if (file->descriptor < 0)
        return false;
    file->size = identify_at((int)file->descriptor, "", AT_EMPTY_PATH).size; // the path may lead elsewhere by now
    long address = system_call_6(SYS_mmap, 0, (long)file->size, PROT_READ, MAP_PRIVATE | flags, file->descriptor, 0);
    file->bytes = address < 0 ? NULL : (const uint8_t *)address;
    return file->bytes;
}

bool map_file(const char *path, struct mapped_file *file) {
    return map_with(path, 0, file);
}

void unmap_file(struct mapped_file *file) {
    if (file->bytes)
        system_call(SYS_munmap, (long)file->bytes, (long)file->size, 0);
    close_file(file->descriptor);
}

bool has_same_bytes(const char *one, const char *other) {
    struct mapped_file first, second;
    map_with(one, MAP_POPULATE, &first);
    map_with(other, MAP_POPULATE, &second);
    bool is_same = first.descriptor >= 0 && second.descriptor >= 0 && first.size == second.size &&
                   (!first.size || (first.bytes && second.bytes && bytes_equal(first.bytes, second.bytes, first.size)));
    unmap_file(&first);
    unmap_file(&second);
    return is_same;
}

char *read_start(const char *path, size_t size) {
    char *start = allocate(size + 1);
    struct mapped_file file;
    if (map_file(path, &file))
        append_bytes(start, (const char *)file.bytes, file.size < size ? file.size : size);
    unmap_file(&file);
    return start;
}
