"""Saves the stack that a probe paints, and puts back what the call did not change.

With several libraries under audit, that stack may hold what another library's open call has left so far.
The thread is in r13 and the caller's rsp in r14. The copy lies above the thread's state.
"""

from .compare import PAINTED_WORD
from .layout import Thread
from .snapshot import COPY

_VECTOR = 16


def routines(footprint: int) -> str:
    """The top `footprint` bytes are left out: the probe's own pushes have already overwritten them."""
    left_out = -(-footprint // _VECTOR) * _VECTOR
    return f"""
    .routine save_stack                 ; the call's arguments are still in the vector registers
        .outermost
        mov rcx, qword ptr [r13 + {Thread.LENGTH}]
        mov rsi, r14
        sub rsi, rcx
        lea rdi, [r13 + {Thread.SIZE}]
        {COPY}
        ret

    .routine put_back_stack
        .outermost
        mov eax, {PAINTED_WORD}
        movd xmm7, eax
        pshufd xmm7, xmm7, 0
        mov rdi, r14
        sub rdi, qword ptr [r13 + {Thread.LENGTH}]
        lea rsi, [r13 + {Thread.SIZE}]
        lea rdx, [r14 - {left_out}]
    put_back_stack.next:
        cmp rdi, rdx
        jae @put_back_stack.done
        movdqu xmm0, xmmword ptr [rdi]
        movdqa xmm1, xmmword ptr [rsi]
        pxor xmm1, xmm0
        movdqa xmm2, xmm0
        pcmpeqb xmm2, xmm7
        pand xmm1, xmm2                 ; where the byte is still paint, its difference from the saved one
        pxor xmm0, xmm1
        movdqu xmmword ptr [rdi], xmm0
        add rdi, {_VECTOR}
        add rsi, {_VECTOR}
        jmp @put_back_stack.next
    put_back_stack.done:
        ret
    """
