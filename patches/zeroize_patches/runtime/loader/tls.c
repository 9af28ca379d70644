#include "tls.h"

#include "app/environment.h"
#include "app/execute.h"
#include "app/memory.h"
#include "app/output.h"
#include "app/start.h"
#include "symbols/symbols.h"
#include "text.h"

// launch.py has the same figures, and writes the tuning in octal and at a fixed width, so that it can change in place.
#define TUNING_PREFIX "glibc.rtld.optional_static_tls=0"
enum { DIGITS = 10, BITS_A_DIGIT = 3 };
enum { MOST_ALIGNMENT = 64, UNTUNED_RESERVE = 1152, DEFAULT_TUNING = 512 }; // the reserve is the sum of the last two

char *find_tuning(const char *tunables, size_t *size) {
    const char *last = NULL;
    for (; tunables && *tunables; tunables++) {
        const char *digits = after_prefix(tunables, TUNING_PREFIX);
        size_t count = 0, value = 0;
        for (; digits && count < DIGITS && digits[count] >= '0' && digits[count] <= '7'; count++)
            value = value << BITS_A_DIGIT | (size_t)(digits[count] - '0');
        if (count == DIGITS) {
            last = digits;
            *size = value;
        }
    }
    return (char *)last;
}

bool write_tuning(char *digits, size_t size) {
    if (size >> (DIGITS * BITS_A_DIGIT))
        return false;
    for (size_t at = DIGITS; at--; size >>= BITS_A_DIGIT)
        digits[at] = (char)('0' + size % (1 << BITS_A_DIGIT));
    return true;
}

// NULL if the process cannot be started again.
static const char *own_path(const char **environment) {
    if (!auxiliary_value(environment, AT_BASE)) // started as `ld.so PROGRAM`, whose own arguments are gone
        return NULL;
    const char *executed = (const char *)auxiliary_value(environment, AT_EXECFN);
    if (is_same_file(executed, OWN_PROGRAM)) // the kernel takes the process's name from this path
        return executed;
    char *path = allocate(PATH_MAX); // that was a script's, and the arguments are now its interpreter's
    return system_call(SYS_readlink, (long)OWN_PROGRAM, (long)path, PATH_MAX - 1) > 0 ? path : NULL;
}

static void restart(const struct start *start, bool keeps_audit) {
    const char **environment = start->environment, *path = own_path(environment);
    if (!path)
        return;
    if (!keeps_audit) {
        for (const char **each = environment; *each; each++)
            if (value_in(*each, "LD_AUDIT"))
                *each = "LD_AUDIT=";
        warn("this program's thread-local storage rules out LD_AUDIT, so it runs without that");
        path = start->mapped ? start->mapped->copy : path;
    }
    execute_file(path, arguments_before(environment), environment);
}

static bool needs_fixed_place(const Elf64_Dyn *entry) {
    for (; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_FLAGS)
            return entry->d_un.d_val & DF_STATIC_TLS;
    return false;
}

static bool read_at(long file, void *buffer, size_t size, size_t offset) {
    return system_call_6(SYS_pread64, file, (long)buffer, (long)size, (long)offset, 0, 0) == (long)size;
}

// From the file, since patchelf and BOLT move the program headers to where they are not easily found in memory.
static size_t measure_tls(const char *path, size_t *alignment) {
    if (!text_contains(path, "/")) // the program, whose storage has its place, or the vDSO
        return 0;
    Elf64_Ehdr header = {0};
    Elf64_Phdr segments[PAGE / sizeof(Elf64_Phdr)];
    long file = open_file(path);
    bool is_read = read_at(file, &header, sizeof header, 0) && header.e_phnum * sizeof *segments <= sizeof segments &&
                   read_at(file, segments, header.e_phnum * sizeof *segments, header.e_phoff);
    close_file(file);
    for (size_t n = 0; is_read && n < header.e_phnum; n++)
        if (segments[n].p_type == PT_TLS) {
            *alignment = segments[n].p_align;
            return segments[n].p_memsz;
        }
    return 0;
}

void check_tls(const struct link_map *map, const struct start *start) {
    static size_t all_bytes, fixed_bytes;
    size_t alignment, size = measure_tls(map->l_name, &alignment), tuning = DEFAULT_TUNING;
    if (!size)
        return;
    bool is_fixed = needs_fixed_place(map->l_ld);
    all_bytes += size + alignment;
    fixed_bytes += is_fixed ? size + alignment : 0;
    struct symbol_table symbols = read_symbol_table(map->l_addr, map->l_ld);
    if (is_fixed ? alignment > MOST_ALIGNMENT
                 : find_symbol(&symbols, "malloc", gnu_hash("malloc"), DEFAULT_VERSION) != NULL) {
        restart(start, false);
        return;
    }
    char *digits = find_tuning(variable(start->environment, "GLIBC_TUNABLES"), &tuning);
    // All of it should fit, since the program too can ask for a fixed place for any library's storage.
    if (digits && all_bytes > UNTUNED_RESERVE + tuning && write_tuning(digits, all_bytes))
        restart(start, true);
    else if (fixed_bytes > UNTUNED_RESERVE + tuning)
        restart(start, false);
}
