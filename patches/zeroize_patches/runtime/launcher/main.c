// DIR/run: executes a command with the folder's hardened copies and a wiped heap.
//
// It starts no child and touches no signal, limit or descriptor, so the command inherits all that it would have.

#include "command.h"
#include "environment.h"
#include "folder.h"
#include "memory.h"
#include "output.h"
#include "settings.h"
#include "system.h"
#include "text.h"
#include "unit.h"

// `app` adds the settings as a segment, on the first page past the linker's end of the program.
extern const char program_end[] __asm__("_end");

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

static const struct setup *setup_for(const char *folder, const struct settings *settings) {
    return text_contains(folder, " ") ? &settings->with_space : &settings->plain;
}

static _Noreturn void check(const char *folder, const struct settings *settings) {
    int code = 0;
    for (size_t n = 0; n < settings->copy_count; n++)
        if (!check_copy(folder, &settings->copies[n]))
            code = 1;
    exit_process(code);
}

static _Noreturn void run(const char *folder, const struct settings *settings, const char **command,
                          const char **environment) {
    struct program *programs = allocate((settings->copy_count + 1) * sizeof *programs), *end = programs;
    for (size_t n = 0; n < settings->copy_count; n++) {
        const struct copy *copy = &settings->copies[n];
        if (!check_copy(folder, copy))
            continue;
        if (copy->is_program)
            *end++ = (struct program){copy->stock, JOIN(folder, "/", copy->copy)};
        if (*copy->library_path)
            environment = with_first(environment, "LD_LIBRARY_PATH", JOIN(folder, "/", copy->library_path));
    }
    const struct setup *setup = setup_for(folder, settings);
    for (size_t n = 0; n < setup->variable_count; n++) {
        const struct variable *each = &setup->variables[n];
        const char *value = each->is_in_folder ? JOIN(folder, "/", each->value) : each->value;
        environment = (each->is_default ? with_default : with_first)(environment, each->name, value);
    }
    execute(command, environment, programs);
}

// The kernel's auxiliary vector follows the environment.
static const char *executed_path(const char **environment) {
    while (*environment)
        environment++;
    for (const char **pair = environment + 1; pair[0]; pair += 2)
        if ((uintptr_t)pair[0] == AT_EXECFN)
            return pair[1];
    return "";
}

// The stack holds the number of arguments, the arguments, NULL, and the environment.
__attribute__((used)) static _Noreturn void start(const char **stack) {
    size_t count = (uintptr_t)stack[0];
    const char **arguments = stack + 1, **environment = arguments + count + 1;
    const char *executed = executed_path(environment), *first = count > 1 ? arguments[1] : "";
    if (!*first || text_equals(first, "-h") || text_equals(first, "--help"))
        print_and_exit(usage(executed), *first ? 0 : EXIT_LAUNCHER_FAILED);
    bool is_check = text_equals(first, "--check"), is_systemd = text_equals(first, "--systemd");
    const char **command = arguments + (text_equals(first, "--") ? 2 : 1);
    if (!*command)
        fail("name a command after --");
    if (*first == '-' && !is_check && !is_systemd && !text_equals(first, "--"))
        fail(JOIN(first, " is not an option of run; see --help"));

    struct settings settings;
    read_settings((const char *)(((uintptr_t)program_end + PAGE - 1) / PAGE * PAGE), &settings);
    const char *folder = find_folder(executed, &settings);
    if (is_systemd)
        print_and_exit(fill_unit(setup_for(folder, &settings)->unit, folder), 0);
    if (is_check)
        check(folder, &settings);
    run(folder, &settings, command, environment);
}

__asm__(".text\n"
        ".globl _start\n"
        "_start:\n"
        "    mov %rsp, %rdi\n"
        "    call start\n");
