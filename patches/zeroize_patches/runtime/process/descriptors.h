// The sockets that the program has made, and made nonblocking, as its calls showed them. A call on one cannot wait.
//
// Any process that shares a descriptor may make it blocking. So no other is ever taken to be nonblocking, and all are
// forgotten when the program starts a child or sends descriptors.
#pragma once

#include <stdint.h>

// Before a child starts.
void share_descriptors(void);

// For a call of `syscall`.
void note_descriptor_syscall(long number, const uintptr_t *arguments);
