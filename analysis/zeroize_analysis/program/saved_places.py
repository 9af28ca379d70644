"""Tells what a function does after setjmp has saved its place from what it does once a longjmp has come back there."""

from collections.abc import Collection

from iced_x86 import FlowControl, Instruction, Mnemonic, Register

from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import CallSite, Function
from zeroize_analysis.x86_64.iced import decode_at
from zeroize_analysis.x86_64.usage import bits, usage_of

_LOOKAHEAD = 6  # instructions, for the test of the result


def calls_after_zero(image: Image, function: Function, setjmps: Collection[CallSite]) -> list[CallSite]:
    """The calls that may follow where one of `setjmps` has returned zero."""
    calls = {call.address: call for call in function.calls}
    seen, pending = set[int](), [_on_zero(image, call.address + call.size) for call in setjmps]
    while pending:
        if (address := pending.pop()) in seen:
            continue
        seen.add(address)
        instruction, call = decode_at(image, address), calls.get(address)
        flow = instruction.flow_control
        if flow == FlowControl.INDIRECT_BRANCH or (call and call.is_tail and call.route == "pointer"):
            return list(function.calls)
        if flow in (FlowControl.NEXT, FlowControl.CONDITIONAL_BRANCH) or (call and call.returns and not call.is_tail):
            pending.append(instruction.next_ip)
        if flow in (FlowControl.CONDITIONAL_BRANCH, FlowControl.UNCONDITIONAL_BRANCH) and not call:
            pending.append(instruction.near_branch_target)
        elif flow == FlowControl.CALL and not call:  # a system call, or a jump by a retpoline
            return list(function.calls)
    return [call for call in function.calls if call.address in seen]


def _on_zero(image: Image, start: int) -> int:
    """Where the code goes on if eax is zero. Unless it plainly tests that, it goes on at `start`."""
    address, is_tested = start, False
    for _ in range(_LOOKAHEAD):
        instruction = decode_at(image, address)
        if is_tested and instruction.mnemonic in (Mnemonic.JE, Mnemonic.JNE):
            return instruction.near_branch_target if instruction.mnemonic == Mnemonic.JE else instruction.next_ip
        if _tests_eax(instruction):
            is_tested = True
        elif instruction.flow_control != FlowControl.NEXT or usage_of(instruction).changes & bits("rax", "flags"):
            break
        address = instruction.next_ip
    return start


def _tests_eax(instruction: Instruction) -> bool:
    operands = instruction.op0_register, instruction.op1_register
    return instruction.mnemonic == Mnemonic.TEST and operands == (Register.EAX, Register.EAX)
