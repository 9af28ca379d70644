// Leads a library's calls to its own exports past their trampolines, so that they cost what they do in the stock file.

#include "linking.h"
#include "system.h"

// A slot that holds anything else is interposed, or not bound yet. It stays, and a call through it is still right.
void bind_own_slots(char *base, const struct own_slot *rows, size_t count, size_t read_only, size_t read_only_size) {
    long pages = (long)(base + read_only);
    if (read_only_size && system_call(SYS_mprotect, pages, (long)read_only_size, PROT_READ | PROT_WRITE))
        return;
    for (const struct own_slot *row = rows; row < rows + count; row++) {
        char *volatile *slot = (char *volatile *)(base + row->slot);
        if (*slot == base + row->trampoline)
            *slot = base + row->function;
    }
    if (read_only_size)
        system_call(SYS_mprotect, pages, (long)read_only_size, PROT_READ);
}
