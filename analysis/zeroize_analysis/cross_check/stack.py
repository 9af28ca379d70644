"""What an instruction does to the registers that point into the stack. It shares no code with x86_64/effects.py."""

from iced_x86 import (
    FlowControl,
    Instruction,
    InstructionInfoFactory,
    MemorySizeExt,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
)

# For each register that is known to point into the stack, the most that it lies below the caller's frame.
StackRegisters = dict[int, int]

RSP, RBP = Register.RSP, Register.RBP
CALLEE_SAVED = (RSP, RBP, Register.RBX, Register.R12, Register.R13, Register.R14, Register.R15)
WORD = 8
_WRITES = (OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
_NO_ACCESS = (OpAccess.NONE, OpAccess.NO_MEM_ACCESS)
_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)
_LARGEST_ALIGNMENT = 1 << 16
_LOW_PARTS = {Register.SPL: 0xFF, Register.SP: 0xFFFF}
_INFO = InstructionInfoFactory()


def falls_through(instruction: Instruction) -> bool:
    if instruction.mnemonic == Mnemonic.SYSCALL:
        return True
    return instruction.flow_control == FlowControl.NEXT and instruction.mnemonic != Mnemonic.HLT


def reached_by(instruction: Instruction, registers: StackRegisters) -> int:
    """How deep an instruction's memory operand lies, or 0 if that is not known to be on the stack."""
    return _operand_depth(instruction, registers) or 0


def read_above(instruction: Instruction, registers: StackRegisters) -> int:
    """How many bytes of the caller's frame lie below the end of an instruction's memory operand."""
    depth = _operand_depth(instruction, registers)
    return 0 if depth is None or depth > 0 else MemorySizeExt.size(instruction.memory_size) - depth


def _operand_depth(instruction: Instruction, registers: StackRegisters) -> int | None:
    base = registers.get(instruction.memory_base)
    if base is None or instruction.memory_index != Register.NONE:
        return None
    is_accessed = any(memory.access not in _NO_ACCESS for memory in _INFO.info(instruction).used_memory())
    return base - _signed(instruction.memory_displacement) if is_accessed else None


def step(instruction: Instruction, registers: StackRegisters) -> None:
    """Applies an instruction that is not a branch."""
    results = _results(instruction, registers)
    for used in _INFO.info(instruction).used_registers():
        if used.access in _WRITES:
            registers.pop(RegisterExt.full_register(used.register), None)
    registers |= results


def _results(instruction: Instruction, registers: StackRegisters) -> StackRegisters:
    name = instruction.mnemonic
    if name == Mnemonic.LEAVE:
        return {RSP: registers[RBP] - WORD} if RBP in registers else {}
    if instruction.is_stack_instruction:
        is_followed = RSP in registers and not (name == Mnemonic.POP and instruction.op0_register == RSP)
        return {RSP: registers[RSP] - instruction.stack_pointer_increment} if is_followed else {}
    if instruction.op_count != 2 or instruction.op0_kind != OpKind.REGISTER:
        return {}
    target, source = instruction.op0_register, instruction.op1_register
    if name == Mnemonic.MOV and source in registers and RegisterExt.is_gpr64(target):
        return {target: registers[source]}
    if target in _LOW_PARTS and RSP in registers and _gives_zero(instruction):  # how gcc aligns to 256 or 65,536
        return {RSP: registers[RSP] + _LOW_PARTS[target]}
    if name == Mnemonic.XCHG:
        return {one: registers[other] for one, other in ((target, source), (source, target)) if other in registers}
    if name == Mnemonic.LEA and instruction.memory_base in registers and instruction.memory_index == Register.NONE:
        depth = registers[instruction.memory_base] - _signed(instruction.memory_displacement)
        return {target: depth} if RegisterExt.is_gpr64(target) else {}
    if target in registers and instruction.op1_kind in _IMMEDIATES:
        amount = _signed(instruction.immediate(1))
        if name == Mnemonic.SUB:
            return {target: registers[target] + amount}
        if name == Mnemonic.ADD:
            return {target: registers[target] - amount}
        if name == Mnemonic.AND and -_LARGEST_ALIGNMENT <= amount < 0:
            return {target: registers[target] + ~amount}  # every bit that it clears may have been set
    return {}


def _gives_zero(instruction: Instruction) -> bool:
    if instruction.mnemonic == Mnemonic.MOV and instruction.op1_kind in (OpKind.IMMEDIATE8, OpKind.IMMEDIATE16):
        return instruction.immediate(1) == 0
    return instruction.mnemonic == Mnemonic.XOR and instruction.op0_register == instruction.op1_register


def _signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)
