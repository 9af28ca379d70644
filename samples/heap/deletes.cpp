// Each form of operator delete, on a block that holds the secret.
#include <new>

#include "secret.h"

template <int alignment> struct alignas(alignment) Key {
    unsigned long words[64];
};

template <typename Block> static Block *filled(Block *block) {
    secret_to_memory(block->words, 64);
    return block;
}

extern "C" void delete_secret(int form) {
    if (form == 0) delete filled(new Key<8>);
    if (form == 1) delete[] filled(new Key<8>[3]);
    if (form == 2) delete filled(new Key<256>);
    if (form == 3) operator delete(filled(new Key<8>), std::nothrow);
}
