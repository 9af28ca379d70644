#include "events.h"

#include "secret.h"

INTERNAL void prepare(void) { LEAK(200); }

long dispatch(long (*handler)(long), long argument) {
    prepare();
    return handler(argument);
}

/* Its handler reads two arguments that this one never touches. */
long dispatch_eight(long (*handler)(void *, long, long, long, long, long, long, long), long a, long b, long c, long d,
                    long e, long f, long g) {
    prepare();
    return handler(0, a, b, c, d, e, f, g + 1);
}

INTERNAL long descend(long levels) {
    volatile long live = levels;
    LEAK(64);
    return (levels ? descend(levels - 1) : 0) + live;
}

long notify(long levels, void (*listener)(void)) {
    long result = descend(levels);
    listener();
    return result + descend(levels);
}
