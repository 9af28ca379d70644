// The settings for a systemd unit.
#pragma once

// Puts the folder's path, quoted for systemd, in place of each mark. launcher.py has the same marks.
const char *fill_unit(const char *unit, const char *folder);
