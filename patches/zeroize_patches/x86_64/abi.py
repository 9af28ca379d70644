"""Facts of the System V x86-64 psABI that the added code relies on."""

from dataclasses import dataclass

RED_ZONE = 128
PAGE = 4096
# A __m512 argument is the most aligned one that a caller puts on the stack without an attribute.
ARGUMENT_ALIGNMENT = 64
# C++ reads an odd pointer to a member function as a vtable offset, and some programs keep tags in the low bits.
FUNCTION_ALIGNMENT = 8

ARGUMENTS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
SCRATCH = ("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11")
CALLEE_SAVED = ("rbx", "rbp", "r12", "r13", "r14", "r15")


@dataclass(frozen=True, order=True)
class Results:
    """How many low bytes of each result register must reach the caller. Zero means: clear it."""

    rax: int = 0  # 0, 1, 2, 4 or 8
    rdx: int = 0  # 0, 4 or 8
    xmm0: int = 0  # 0, 4, 8, 16, 32 or 64
    xmm1: int = 0  # 0, 4, 8 or 16
    x87: int = 0  # not bytes but registers: 0, 1 (st0) or 2 (st0 and st1)
    signed: bool = False  # a result of 1 or 2 bytes is sign-extended to 4, for callers that read it as an int


VOID = Results()
SCALAR = Results(rax=8)
# Two vector registers hold one eightbyte each. Only clang without AVX returns more in xmm1: half of a wide vector.
BY_THE_PSABI = Results(rax=8, rdx=8, xmm0=64, xmm1=8, x87=2)
ANYTHING = Results(rax=8, rdx=8, xmm0=64, xmm1=16, x87=2)
