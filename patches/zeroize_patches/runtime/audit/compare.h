// Judges a call that has returned. `top` is its caller's rsp.
#pragma once

#include "layout.h"

// Adds what the call left to its row.
void compare(const struct tally *shared, struct row *row, const struct thread *thread, uint8_t *top);
// With several libraries under audit, the painted stack may have held what another library's open call has left so far.
// This puts back each byte that the call did not change, but for the top `left_out`.
void put_back_stack(const struct thread *thread, uint8_t *top, size_t left_out);
