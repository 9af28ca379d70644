#include "unit.h"

#include "app/memory.h"
#include "text.h"

#define FOLDER_IN_VALUE "\1"
#define FOLDER_IN_COMMAND "\2"

static const char *quote(const char *text, bool is_in_command) {
    char *quoted = allocate(2 * text_length(text) + 1), *end = quoted;
    for (; *text; text++) {
        if (*text == '\\' || *text == '"')
            *end++ = '\\';
        else if (*text == '%' || (*text == '$' && is_in_command))
            *end++ = *text;
        *end++ = *text;
    }
    return quoted;
}

const char *fill_unit(const char *unit, const char *folder) {
    for (const char *filled = "";; unit++) {
        size_t length = length_before(unit, FOLDER_IN_VALUE FOLDER_IN_COMMAND);
        if (!unit[length])
            return JOIN(filled, unit);
        filled = JOIN(filled, first_bytes(unit, length), quote(folder, unit[length] == *FOLDER_IN_COMMAND));
        unit += length;
    }
}
