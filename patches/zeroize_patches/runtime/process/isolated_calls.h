// Lets a signal handler interrupt a call under --isolate, so that the call need not block signals.
#pragma once

// A handler has no thunk, so calls must block signals again.
void stop_watching_domains(void);
