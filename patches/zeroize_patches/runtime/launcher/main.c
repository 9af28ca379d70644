// DIR/run: executes a command with the folder's hardened copies and a wiped heap.
//
// It starts no child and touches no signal, limit or descriptor, so the command inherits all that it would have.

#include "app/environment.h"
#include "app/memory.h"
#include "app/output.h"
#include "app/settings.h"
#include "app/start.h"
#include "command.h"
#include "folder.h"
#include "system.h"
#include "text.h"
#include "unit.h"

static _Noreturn void print_and_exit(const char *text, int code) {
    if (!write_text(STDOUT_FILENO, text))
        fail("the output cannot be written");
    exit_process(code);
}

static const char *usage(const char *name) {
    return JOIN("usage: ", name, " COMMAND...   run it with the hardened libraries\n",                    //
                "       ", name, " --check      exit 1 if a library has changed since it was hardened\n", //
                "       ", name, " --systemd    print the same settings for a systemd unit\n");
}

static _Noreturn void check(const struct settings *settings) {
    int code = 0;
    for (size_t n = 0; n < settings->copy_count; n++)
        if (!check_copy(&settings->copies[n], true))
            code = 1;
    exit_process(code);
}

static _Noreturn void run(const struct settings *settings, const char **command, const char **environment) {
    struct program *programs = allocate((settings->copy_count + 1) * sizeof *programs), *end = programs;
    for (size_t n = 0; n < settings->copy_count; n++) {
        const struct copy *copy = &settings->copies[n];
        if (!check_copy(copy, false))
            continue;
        if (copy->use == EXECUTED)
            *end++ = (struct program){copy->stock.path, copy->copy};
        if (*copy->library_path)
            environment = with_first(environment, "LD_LIBRARY_PATH", copy->library_path);
    }
    for (size_t n = 0; n < settings->setup->variable_count; n++) {
        const struct variable *each = &settings->setup->variables[n];
        environment = (each->is_default ? with_default : with_first)(environment, each->name, each->value);
    }
    execute(command, environment, programs);
}

// The stack holds the number of arguments, the arguments, NULL, and the environment.
__attribute__((used)) static _Noreturn void start(const char **stack) {
    size_t count = (uintptr_t)stack[0];
    const char **arguments = stack + 1, **environment = arguments + count + 1;
    const char *executed = (const char *)auxiliary_value(environment, AT_EXECFN);
    const char *first = count > 1 ? arguments[1] : "";
    if (!*first || text_equals(first, "-h") || text_equals(first, "--help"))
        print_and_exit(usage(executed), *first ? 0 : EXIT_LAUNCHER_FAILED);
    bool is_check = text_equals(first, "--check"), is_systemd = text_equals(first, "--systemd");
    const char **command = arguments + (text_equals(first, "--") ? 2 : 1);
    if (!*command)
        fail("name a command after --");
    if (*first == '-' && !is_check && !is_systemd && !text_equals(first, "--"))
        fail(JOIN(first, " is not an option of run; see --help"));

    struct settings settings;
    read_settings(own_settings(), &settings);
    const char *folder = find_folder(executed, &settings);
    place_in_folder(&settings, folder);
    if (is_systemd)
        print_and_exit(fill_unit(settings.setup->unit, folder), 0);
    if (is_check)
        check(&settings);
    run(&settings, command, environment);
}

__asm__(".text\n"
        ".globl _start\n"
        "_start:\n"
        "    mov %rsp, %rdi\n"
        "    call start\n");
