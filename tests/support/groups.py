"""Two small libraries that work together, for the tests of groups and of a library's calls to its own exports."""

from .key_on_stack import library

KEY = "static unsigned char key[32];\n#define FILL for (int n = 0; n < 32; n++) key[n] = 0x81 + 3 * n\n"
# `LEFT(key)` counts the pieces of the key in the dead stack, with no call that would overwrite them.
LEFT = """
#define LEFT(key) ({ long pieces = 0; const volatile char *top; __asm__ volatile("mov %%rsp, %0" : "=r"(top)); \\
    for (int at = 8; at < 20000; at++) pieces += *(const volatile long *)(top - at) == *(const long *)(key); pieces; })
"""
# A shallow function needs no mark, and a deep one passes one. Each has a frame, since it calls another.
LOWER = """
static EXPAND(fill_little, 256)
static EXPAND(fill_much, 12000)
__attribute__((noinline)) long shallow(const unsigned char *key) { return fill_little(key) + 1; }
__attribute__((noinline)) long deep(const unsigned char *key) { return fill_much(key) + 1; }
"""
DECLARED = f"{LEFT}long shallow(const unsigned char *), deep(const unsigned char *);\n"


def counting(function, name="op"):
    """Source of a function whose result is what its call to `function` has left."""
    return f"long {name}(const unsigned char *key) {{ {function}(key); return LEFT(key); }}\n"


def upper(folder, source, *flags, name="upper", compiler="gcc"):
    return library(folder, name, DECLARED + source, "-llower", *flags, compiler=compiler)
