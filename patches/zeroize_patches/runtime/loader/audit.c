// A module for glibc's LD_AUDIT interface, which makes the loader open a copy in place of a library or of the program.

#include <link.h>

#include "app/bytes.h"
#include "app/copies.h"
#include "direct.h"
#include "folder.h"
#include "origin.h"
#include "overlay/overlay.h"
#include "system.h"
#include "text.h"
#include "tls.h"

// The loader's pointers to a file's dynamic entries, by tag. They are private to it, so their place is checked.
enum { INFO_OFFSET = 64, LONGEST_DYNAMIC = 1 << 16 };

static struct settings settings;
static struct start start;
static bool is_running, is_only_module;
// The loader calls this module under its lock, so one of each is enough.
static const char *asked, *given;
static const struct copy *chosen;

// The program may later write over its environment, so it is read now.
__attribute__((constructor)) static void on_load(int count, const char **arguments, const char **environment) {
    (void)count;
    read_settings(own_settings(), &settings);
    const char *folder = folder_in_audit_list(environment, settings.marker);
    if (folder)
        place_in_folder(&settings, folder);
    else
        settings.copy_count = 0;
    is_only_module = !has_other_audit_module(environment);
    start = (struct start){environment, use_program_copy(&settings, arguments, environment)};
}

EXPORTED unsigned int la_version(unsigned int version) {
    (void)version;
    return 1;
}

// Leading slashes make it at least `length` long, so that la_objopen has room to write the path that was asked for.
static const char *lengthened(const char *path, size_t length) {
    static char answer[PATH_MAX]; // the kernel has found both paths, so they fit
    char *end = answer;
    for (size_t have = text_length(path); have < length; have++)
        *end++ = '/';
    append_text(end, path);
    return answer;
}

// The loader takes the path that this returns for `name`.
EXPORTED char *la_objsearch(const char *name, uintptr_t *cookie, unsigned int flag) {
    (void)flag;
    given = NULL;
    for (const struct copy *each = settings.copies; each < settings.copies + settings.copy_count; each++)
        if (*each->name && text_equals(name, each->name))
            return (char *)(is_readable(each->copy) ? each->copy : name);
    asked = expand_origin(name, ((const struct link_map *)*cookie)->l_name);
    chosen = library_copy(&settings, asked);
    if (chosen)
        name = given = lengthened(chosen->copy, text_length(asked));
    return (char *)name;
}

static bool is_to_be_bound_now(const char *path) {
    struct identity file = settings.bound_count ? identify(*path ? path : OWN_PROGRAM) : (struct identity){0};
    for (size_t n = 0; n < settings.bound_count; n++)
        if (is_known_file(&file, &settings.bound_now[n]))
            return true;
    return false;
}

static bool bind_now(struct link_map *map) {
    const Elf64_Dyn **info = (const Elf64_Dyn **)((char *)map + INFO_OFFSET), *strings = info[DT_STRTAB];
    if ((uintptr_t)strings - (uintptr_t)map->l_ld >= LONGEST_DYNAMIC || strings->d_tag != DT_STRTAB)
        return false;
    info[DT_BIND_NOW] = strings; // any pointer here will do
    return true;
}

// The file is mapped, and not yet relocated.
EXPORTED unsigned int la_objopen(struct link_map *map, Lmid_t namespace, uintptr_t *cookie) {
    (void)namespace, (void)cookie;
    if (!is_running)
        check_tls(map, &start);
    if (given && text_equals(map->l_name, given))
        append_text(map->l_name, asked); // a library that asks dladdr where it is must still find its own files
    bool stays_lazy = is_to_be_bound_now(map->l_name) && !bind_now(map);
    if (given && *chosen->direct && is_only_module && !stays_lazy && is_same_file(map->l_name, chosen->stock.path))
        use_direct_copy(map, chosen->direct);
    given = NULL;
    return 0; // no call of this file is to be audited
}

EXPORTED void la_activity(uintptr_t *cookie, unsigned int flag) {
    (void)cookie;
    is_running |= flag == LA_ACT_CONSISTENT; // the libraries of the start are all there
}
