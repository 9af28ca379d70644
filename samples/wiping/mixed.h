/* What a generated library (tests/support/control_flow.py) and its driver share. */
#pragma once

/* A call leaves its tag, masked with this, in every frame. */
#define TAG_MASK 0x5ec2e7d1c0def00dL

#ifdef __cplusplus
extern "C" {
#endif
typedef long step(void *back, long tag, long fuel);
struct entry {
    step *function;
    long is_variadic;
};
extern const struct entry entries[];
#ifdef __cplusplus
}
#endif
