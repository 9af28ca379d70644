#include "by_loader.h"

#include "app/bytes.h"
#include "app/copies.h"
#include "app/environment.h"
#include "app/execute.h"
#include "app/memory.h"
#include "text.h"

#define NAME_OPTION "argv0" // of glibc since 2.33, and of musl

// The words as the kernel got them, or none. The loader has taken its own off the stack.
static const char **whole_command(void) {
    for (size_t room = PAGE;; room *= 2) {
        char *text = allocate(room + 1);
        long file = open_file("/proc/self/cmdline"), size = system_call(SYS_read, file, (long)text, (long)room);
        close_file(file);
        if (size == (long)room)
            continue;
        size_t count = 0;
        for (long at = 0; at < size; at++)
            count += !text[at];
        const char **words = (const char **)allocate((count + 1) * sizeof *words);
        for (size_t n = 0; n < count; text += text_length(text) + 1)
            words[n++] = text;
        return words;
    }
}

static bool has_name_option(void) {
    struct mapped_file loader;
    bool is_found = false;
    if (map_file(OWN_PROGRAM, &loader))
        for (size_t at = 0; !is_found && at + sizeof NAME_OPTION <= loader.size; at++)
            is_found = bytes_equal(loader.bytes + at, NAME_OPTION, sizeof NAME_OPTION);
    unmap_file(&loader);
    return is_found;
}

// As ldd makes it.
static bool only_lists(const char **options, size_t count, const char **environment) {
    while (count--)
        if (text_equals(options[count], "--list"))
            return true;
    return variable(environment, "LD_TRACE_LOADED_OBJECTS");
}

void execute_copy_by_loader(const struct settings *settings, const char **arguments, const char **environment) {
    const char **words = whole_command();
    if (list_length(words) <= list_length(arguments))
        return;
    size_t place = list_length(words) - list_length(arguments);
    const char *program = words[place];
    struct identity file = identify(program);
    const struct copy *copy = copy_of(settings, MAPPED, &file);
    if (!copy || only_lists(words, place, environment) || !is_usable(copy) || !has_name_option())
        return;
    words[place] = copy->copy;
    // The kernel takes the process's name from this path. A later option of the user's own overrules ours.
    const char *loader = is_same_file(*words, OWN_PROGRAM) ? *words : OWN_PROGRAM;
    execute_or_fail(loader, concatenate(LIST(*words, "--" NAME_OPTION, program), words + 1), environment);
}
