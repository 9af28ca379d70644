#include "origin.h"

#include "app/bytes.h"
#include "app/files.h"
#include "system.h"
#include "text.h"

const char *expand_origin(const char *path, const char *asker) {
    static char expanded[2 * PATH_MAX];
    const char *plain = after_prefix(path, "$ORIGIN/"), *rest = plain ? plain : after_prefix(path, "${ORIGIN}/");
    if (!rest || text_length(rest) >= PATH_MAX || text_length(asker) >= PATH_MAX)
        return path;
    if (*asker) {
        append_text(expanded, asker);
    } else {
        long length = system_call(SYS_readlink, (long)OWN_PROGRAM, (long)expanded, PATH_MAX - 1);
        if (length <= 0)
            return path;
        expanded[length] = '\0';
    }
    append_text((char *)base_name(expanded), rest);
    return expanded;
}
