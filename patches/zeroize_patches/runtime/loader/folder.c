#include "folder.h"

#include "app/environment.h"
#include "app/files.h"
#include "app/memory.h"
#include "app/settings.h"
#include "text.h"

const char *folder_in_audit_list(const char **environment, const char *marker) {
    for (; *environment; environment++)
        for (const char *rest = value_in(*environment, "LD_AUDIT"); rest && *rest; rest += *rest == ':') {
            const char *entry = first_bytes(rest, length_before(rest, ":")), *folder = folder_of_module(entry);
            if (folder && identify(JOIN(folder, "/", marker)).is_regular)
                return folder;
            rest += text_length(entry);
        }
    return NULL;
}
