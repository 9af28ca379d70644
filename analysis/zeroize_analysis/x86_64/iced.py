"""Decodes with iced-x86, for the passes that need an instruction's fields and not its text."""

import iced_x86
from iced_x86 import Code, Instruction, Mnemonic, Register

from zeroize_analysis.elf.image import Image

LONGEST_INSTRUCTION = 15
NEAR_JUMP_SIZE = 5  # a shorter jump cannot be retargeted
ARITHMETIC_FLAGS = 0x3F  # OF, SF, ZF, AF, CF and PF, as iced-x86 numbers them
MNEMONICS = {number: name.lower() for name, number in vars(Mnemonic).items() if name.isupper()}
REGISTER_NAMES = {number: name.lower() for name, number in vars(Register).items() if name.isupper()}
_LONGEST_PLT_ENTRY = 17  # `endbr64`, the load of an index, and `bnd jmp`


def decode_range(image: Image, start: int, end: int) -> iced_x86.Decoder:
    return iced_x86.Decoder(64, image.rest(start, end - start), ip=start)


def decode_at(image: Image, address: int) -> Instruction:
    """The result is invalid if the address holds no instruction, or lies outside the code."""
    if not image.is_code(address):
        return Instruction()
    return decode_range(image, address, address + LONGEST_INSTRUCTION).decode()


def plt_slot(image: Image, address: int) -> int | None:
    """The cell that the code here jumps through, if it is a PLT entry or has the form of one."""
    for each in decode_range(image, address, address + _LONGEST_PLT_ENTRY) if image.is_code(address) else ():
        if each.is_jmp_near_indirect and each.is_ip_rel_memory_operand:
            return each.ip_rel_memory_address
        loads_index = each.code == Code.MOV_R32_IMM32 and each.op0_register == Register.R11D  # as mold's entries do
        if each.mnemonic != Mnemonic.ENDBR64 and not loads_index:
            break
    return None
