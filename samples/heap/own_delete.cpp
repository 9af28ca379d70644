// A plugin with its own new and delete, whose blocks `free` must never see.
#include <cstdlib>

static char arena[64];
static int deleted;

void *operator new(std::size_t) { return arena + 16; }
void operator delete(void *) noexcept { deleted++; }
void operator delete(void *, std::size_t) noexcept { deleted++; }

extern "C" void delete_secret(int) {
    int *volatile number = new int;
    delete number;
    if (deleted != 1) abort();
}
