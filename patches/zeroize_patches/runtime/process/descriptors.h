// The sockets that the program has made, and made nonblocking, as its calls showed them. A call on one cannot wait.
//
// Any process that shares a descriptor may make it blocking. So no other is ever taken to be nonblocking, and all are
// forgotten when the program starts a child or sends descriptors.
#pragma once

#include "process/hooks.h"

// The module that starts children calls this first.
EXPORTED void zeroize_rewrite_shares_descriptors(void);

// For a call of `syscall`.
void note_descriptor_syscall(long number, const uintptr_t *arguments);
