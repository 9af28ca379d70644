// The files of a process that have a protected heap share one domain, which the first of them to load founds.
#pragma once

// Founds the domain or joins it. Its blocks and hooks must outlast `dlclose`, so the file stays loaded.
void start_shared_domain(void);
