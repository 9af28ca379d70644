"""Which instructions Unicorn is trusted with, and which are modelled.

Unicorn runs much of what it does not know as something else: three-operand `vpxor` as `pxor`, `kxor` as a `cmov`. It
also runs in ring 0. So an instruction runs only if it is listed here.
"""

import re
from collections.abc import Callable
from functools import cache
from itertools import starmap
from typing import NamedTuple

import capstone
from zeroize_analysis.facts import Instruction

from .cpu import MODELLED
from .endings import AbortedError, UnmodelledError

_INTEGER = """
    mov movabs movzx movsx movsxd movbe movnti lea xchg xadd cmpxchg cmpxchg8b cmpxchg16b bswap push pop pushfq popfq
    leave add adc sub sbb inc dec neg not and or xor cmp test mul imul div idiv shl sal shr sar shld shrd rol ror rcl
    rcr bt[src]? bsf bsr tzcnt lzcnt popcnt crc32 cbw cwde cdqe cwd cdq cqo clc stc cmc cld std lahf sahf xlatb
    (set|cmov|j)n?([abgl]e?|[ceopsz]) jmp j[er]cxz loop(n?e)? call ret (movs|stos|lods|scas|cmps)[bwdq]
    mulx adcx adox rorx andn s(hl|hr|ar)x nop endbr64 rdsspq pause [lms]fence prefetch.* clflush int3"""
# tests/test_real_bodies.py compares their register forms with the processor.
_VECTOR = """
    mov[dq] movdq[au] movq2dq movdq2q mov[aulh]p[sd] movs[sd] movhlps movlhps movddup movs[hl]dup movmskp[sd] lddqu
    movnt(q|dqa?|p[sd]) emms pand pandn por pxor p(add|sub)([bwdq]|u?s[bw]) pmul(l[wd]|hu?w|hrsw|u?dq) pmadd(wd|ubsw)
    ps[lr]l([wdq]|dq) psra[wd] pcmp(eq|gt)[bwdq] p(min|max)[su][bwd] pavg[bw] pabs[bwd] psign[bwd] psadbw ptest
    pshuf([bwd]|[hl]w) palignr punpck[hl](bw|wd|dq|qdq) pack[su]s(wb|dw) p(insr|extr)[bwdq] pmovmskb
    pmov[sz]x(b[wdq]|w[dq]|dq) pblend(w|vb) blendv?p[sd] shufp[sd] unpck[hl]p[sd] (insert|extract)ps
    (and|andn|or|xor)p[sd] (add|sub|mul|div|sqrt|min|max)[sp][sd] cmpn?(eq|lt|le|ord|unord)[sp][sd] u?comis[sd]
    cvtt?(s[sdi]|p[sd]|dq)2(s[sdi]|p[sd]|dq) aes(enc|dec)(last)? aesimc aeskeygenassist pclmul.*qdq stmxcsr"""
_X87 = """
    fld[z1]? fild fi?stp? fxch fi?(add|subr?|mul|divr?)p? fchs fabs fu?com(i|ip|pi) fcmov.* fnstcw fldcw wait
    fx(save|rstor)(64)?"""
_TRUSTED = re.compile("|".join(f"{_INTEGER} {_VECTOR} {_X87}".split()))
_PREFIXES = {"lock", "rep", "repe", "repne", "repz", "repnz", "bnd", "notrack"}
_SYSTEM_REGISTER = re.compile(r"\b([cd]r\d+|[c-gs]s)\b(?!:)|\bgs:")
_CHUNK = 96


class Line(NamedTuple):
    """Instructions that run one after the other, up to the first that chooses where to go on."""

    last: Instruction
    modelled: tuple[Instruction, ...]


@cache
def _capstone() -> capstone.Cs:
    return capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)


@cache
def bare(mnemonic: str) -> str:
    return " ".join(word for word in mnemonic.split() if word not in _PREFIXES)


@cache
def is_trusted(mnemonic: str) -> bool:
    return bool(_TRUSTED.fullmatch(bare(mnemonic)))


def read_line(read: Callable[[int, int], bytes], address: int) -> Line:
    modelled = []
    while rows := list(_capstone().disasm_lite(read(address, _CHUNK), address)):
        for found in starmap(Instruction, rows):
            name, address = bare(found.mnemonic), found.address + found.size
            if name in MODELLED:
                modelled.append(found)
            elif name in ("ud2", "hlt"):
                raise AbortedError
            elif not is_trusted(found.mnemonic) or _SYSTEM_REGISTER.search(found.text):
                raise UnmodelledError(f"uses `{name}`, which is not modelled")
            elif name.startswith(("j", "call", "ret", "loop")) or found.mnemonic.startswith("rep"):
                return Line(found, tuple(modelled))
    raise UnmodelledError("uses an instruction that cannot be decoded")
