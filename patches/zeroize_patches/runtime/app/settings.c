#include "settings.h"

#include "memory.h"
#include "system.h"
#include "text.h"

const char *own_settings(void) {
    extern const char file_end[] __asm__("_end") __attribute__((visibility("hidden")));
    return (const char *)(((uintptr_t)file_end + PAGE - 1) / PAGE * PAGE);
}

static const char *next_text(const char **fields) {
    const char *text = *fields;
    *fields += text_length(text) + 1;
    return text;
}

static size_t next_number(const char **fields) {
    size_t number = 0;
    for (const char *digit = next_text(fields); *digit; digit++)
        number = 10 * number + (size_t)(*digit - '0');
    return number;
}

static void read_known_file(const char **fields, struct known_file *file) {
    file->path = next_text(fields);
    file->size = next_number(fields);
}

static void read_copy(const char **fields, struct copy *copy) {
    read_known_file(fields, &copy->stock);
    copy->copy = next_text(fields);
    copy->kept = next_text(fields);
    copy->use = (enum use)next_number(fields);
    copy->changed = next_number(fields);
    copy->shown = next_text(fields);
    copy->name = next_text(fields);
    copy->library_path = next_text(fields);
    copy->direct = next_text(fields);
}

static void read_variable(const char **fields, struct variable *variable) {
    variable->name = next_text(fields);
    variable->value = next_text(fields);
    variable->is_default = next_number(fields);
    variable->is_in_folder = next_number(fields);
}

static void read_setup(const char **fields, struct setup *setup) {
    setup->variable_count = next_number(fields);
    setup->variables = allocate(setup->variable_count * sizeof *setup->variables);
    for (size_t n = 0; n < setup->variable_count; n++)
        read_variable(fields, &setup->variables[n]);
    setup->unit = next_text(fields);
}

void read_settings(const char *fields, struct settings *settings) {
    settings->marker = next_text(&fields);
    settings->longest_folder = next_number(&fields);
    settings->required_count = next_number(&fields);
    settings->required = (const char **)allocate(settings->required_count * sizeof *settings->required);
    for (size_t n = 0; n < settings->required_count; n++)
        settings->required[n] = next_text(&fields);
    settings->copy_count = next_number(&fields);
    settings->copies = allocate(settings->copy_count * sizeof *settings->copies);
    for (size_t n = 0; n < settings->copy_count; n++)
        read_copy(&fields, &settings->copies[n]);
    settings->bound_count = next_number(&fields);
    settings->bound_now = allocate(settings->bound_count * sizeof *settings->bound_now);
    for (size_t n = 0; n < settings->bound_count; n++)
        read_known_file(&fields, &settings->bound_now[n]);
    read_setup(&fields, &settings->plain);
    read_setup(&fields, &settings->with_space);
}

static void place(const char **path, const char *folder) {
    if (**path && **path != '/')
        *path = JOIN(folder, "/", *path);
}

void place_in_folder(struct settings *settings, const char *folder) {
    for (struct copy *copy = settings->copies; copy < settings->copies + settings->copy_count; copy++) {
        place(&copy->copy, folder);
        place(&copy->kept, folder);
        place(&copy->library_path, folder);
        place(&copy->direct, folder);
    }
    for (size_t n = 0; n < settings->bound_count; n++)
        place(&settings->bound_now[n].path, folder);
    const struct setup *setup = settings->setup = text_contains(folder, " ") ? &settings->with_space : &settings->plain;
    for (size_t n = 0; n < setup->variable_count; n++)
        if (setup->variables[n].is_in_folder)
            place(&setup->variables[n].value, folder);
}

const char *folder_of_module(const char *path) {
    size_t length = *path == '/' ? text_length(path) : 0;
    for (int slashes = 0; length && slashes < 3;)
        slashes += path[--length] == '/';
    return after_prefix(path + length, "/loader/") ? first_bytes(path, length) : NULL;
}
