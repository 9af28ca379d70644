"""Tells which parts of a result may be arguments of a call to the C library, from how the path prepared that call."""

import re
from typing import NamedTuple

from iced_x86 import Code, Instruction, OpKind, Register

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.x86_64.formats import format_position, most_integer_arguments
from zeroize_analysis.x86_64.usage import BITS, register_bit

from .parts import EVERY_PART, RDX, XMM0, XMM0_LOW, XMM1

# glibc's libc.so.6 has few functions with a floating-point argument. The rest are in libm.
_TAKES_FLOAT = re.compile(
    r"_*(q?[efg]cvt|strfrom|ldexp|frexp|modf|scalb|copysign|finite|isinf|isnan|signbit|fpclassify|issignaling).*"
)
_CONVERTS_FLOATS = re.compile(r".*(printf|syslog|strfmon).*|err(x|or|or_at_line)?|warnx?|argp_\w+|makecontext")
_PRESERVES_REGISTERS = ("mcount", "_mcount", "__fentry__")
_WITH_TWO_ARGUMENTS = re.compile(
    r"f?put[sc]|str(cpy|cat|str|rchr|casecmp|nlen)|(pthread_)?kill|signal|nanosleep|clock_gettime|gettimeofday"
    r"|mun(map|lock)|mlock|dl(sym|open)|bzero|f?stat|access|pthread_cond_wait|(_|sig)?longjmp|__longjmp_chk"
)
_PRINTS = ("printf", "__printf_chk", "fprintf", "dprintf", "sprintf")  # whose format comes before rdx
_BEFORE_RDX = ("rdi", "rsi")
_LOADS_OF_AL = (Code.MOV_R32_IMM32, Code.MOV_R8_IMM8)
_CLEARS = (Code.XOR_RM32_R32, Code.XOR_R32_RM32)
_COPIES = (Code.MOV_RM64_R64, Code.MOV_R64_RM64)


class Preparation(NamedTuple):
    has_second_argument: bool = False  # rsi was written. Without a second argument there is no third, in rdx
    vector_count: int | None = None  # al, which tells a variadic function how many vector registers are arguments
    text: tuple[Image, int] | None = None  # the address that was loaded last, which may be that of a format
    text_in: int = 0  # the registers that hold it

    def after(self, image: Image, instruction: Instruction, changes: int) -> "Preparation":
        text, text_in = self.text, self.text_in & ~changes
        if instruction.code == Code.LEA_R64_M and instruction.is_ip_rel_memory_operand:
            text, text_in = (image, instruction.ip_rel_memory_address), changes
        elif instruction.code == Code.MOV_R32_IMM32 and image.is_fixed and image.load_at(instruction.immediate(1)):
            text, text_in = (image, instruction.immediate(1)), changes
        elif instruction.code in _COPIES and instruction.op1_kind == OpKind.REGISTER:
            text_in |= changes if self.text_in & register_bit(instruction.op1_register) else 0
        count = _constant_in_al(instruction) if changes & BITS["rax"] else self.vector_count
        return Preparation(
            self.has_second_argument or bool(changes & BITS["rsi"]), count, text if text_in else None, text_in
        )

    def read_by(self, name: str) -> int:
        if name in _PRESERVES_REGISTERS:
            return EVERY_PART
        if _TAKES_FLOAT.fullmatch(name):
            return RDX | XMM0 | XMM1
        found = RDX if self._may_pass_third(name) else 0
        if _CONVERTS_FLOATS.fullmatch(name) and self.vector_count != 0:
            return found | XMM0_LOW | (0 if self.vector_count == 1 else XMM1)
        return found

    def _may_pass_third(self, name: str) -> bool:
        if (
            not self.has_second_argument
            or not libc.may_take_third_argument(name)
            or _WITH_TWO_ARGUMENTS.fullmatch(name)
        ):
            return False
        position = format_position(name) if name in _PRINTS else None
        if position is None or not self.text or not self.text_in & BITS[_BEFORE_RDX[position]]:
            return True
        count = most_integer_arguments(*self.text)
        return count is None or position + count >= len(_BEFORE_RDX)


def is_standard(name: str, uses_glibc: bool) -> bool:
    """For an import with none of glibc's versions. That is one of musl, or of C++ if its name is reserved."""
    if uses_glibc and not name.startswith("_"):
        return False
    return libc.is_known(name) and (libc.describe(name).is_plain or name.endswith(("printf", "scanf")))


def _constant_in_al(instruction: Instruction) -> int | None:
    if instruction.op0_register not in (Register.EAX, Register.AL):
        return None
    if instruction.code in _LOADS_OF_AL:
        return instruction.immediate(1) & 0xFF
    return 0 if instruction.code in _CLEARS and instruction.op1_register == Register.EAX else None
