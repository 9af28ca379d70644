#include "script.h"

#include "text.h"

static bool is_blank(char letter) {
    return letter == ' ' || letter == '\t';
}

static char *skip_blanks(char *text) {
    while (is_blank(*text))
        text++;
    return text;
}

bool parse_script(char *start, struct script *script) {
    if (!after_prefix(start, "#!"))
        return false;
    char *end = start + length_before(start, "\n");
    while (is_blank(end[-1]))
        end--;
    *end = '\0';
    char *name = skip_blanks(start + 2), *name_end = name + length_before(name, " \t");
    script->interpreter = name;
    script->option = *name_end ? skip_blanks(name_end) : NULL;
    *name_end = '\0';
    return *name != '\0';
}
