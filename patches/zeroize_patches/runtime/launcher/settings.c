#include "settings.h"

#include "memory.h"
#include "text.h"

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

static void read_copy(const char **fields, struct copy *copy) {
    copy->stock = next_text(fields);
    copy->kept = next_text(fields);
    copy->copy = next_text(fields);
    copy->shown = next_text(fields);
    copy->library_path = next_text(fields);
    copy->is_program = next_number(fields);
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
    settings->longest_folder = next_number(&fields);
    settings->required_count = next_number(&fields);
    settings->required = (const char **)allocate(settings->required_count * sizeof *settings->required);
    for (size_t n = 0; n < settings->required_count; n++)
        settings->required[n] = next_text(&fields);
    settings->copy_count = next_number(&fields);
    settings->copies = allocate(settings->copy_count * sizeof *settings->copies);
    for (size_t n = 0; n < settings->copy_count; n++)
        read_copy(&fields, &settings->copies[n]);
    read_setup(&fields, &settings->plain);
    read_setup(&fields, &settings->with_space);
}
