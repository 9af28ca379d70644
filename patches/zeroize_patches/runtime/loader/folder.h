// An audit module is not told its own path, and LD_AUDIT may list the modules of several folders.
#pragma once

// The folder that has the file `marker`, or NULL.
const char *folder_in_audit_list(const char **environment, const char *marker);
