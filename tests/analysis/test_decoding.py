"""The effects that are read from an instruction's text, against iced-x86's own account of them."""

import random
from collections import Counter

import capstone
import iced_x86
import pytest
from iced_x86 import OpAccess, Register, RegisterExt
from msgspec.structs import astuple
from zeroize_analysis.x86_64.decode import (
    IN_XMM0,
    IN_XMM1,
    IN_XMM6_TO_15,
    NAMES,
    RIP,
    RSP,
    MemoryOperand,
    decode_newer,
    operation,
)

WRITES = (OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
VECTOR_BITS = {0: IN_XMM0, 1: IN_XMM1} | dict.fromkeys(range(6, 16), IN_XMM6_TO_15)
LEGACY = [prefix + rex + table for prefix in ("", "66", "f2", "f3") for rex in ("", "48") for table in ("", "0f")]
OPENINGS = [*LEGACY, "660f38", "660f3a", "f30f38", "0f01", "f30fa6", "f30fa7", "c5", "c4e1", "c4e2", "c4e3"]
OPENINGS += [f"62f{table}" for table in (1, 2, 3, 5, 6)]
# The walk handles the first two by name. The third leaves the low halves as they are.
EXCEPTIONS = ("leave", "enter", "vzeroupper")


def random_instructions(rng, tries):
    seen = Counter()
    for _ in range(tries):
        code = bytes.fromhex(rng.choice(OPENINGS)) + rng.randbytes(12)
        found = iced_x86.Decoder(64, code).decode()
        seen[found.code] += 1
        is_ordinary = not found.is_privileged and found.flow_control == iced_x86.FlowControl.NEXT
        if not found.is_invalid and is_ordinary and seen[found.code] <= 4:
            yield code, found


def test_no_write_to_a_register_is_missed():
    old, factory = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64), iced_x86.InstructionInfoFactory()
    missed, newer = [], 0
    for code, expected in random_instructions(random.Random(1), 300_000):
        row = next(old.disasm_lite(code, 0, 1), None)
        _, size, mnemonic, text = row or astuple(decode_newer(code, 0))
        op, newer = operation(mnemonic, text), newer + (row is None)
        written = {
            RegisterExt.full_register(u.register) for u in factory.info(expected).used_registers() if u.access in WRITES
        }
        general = {each - Register.RAX for each in written if RegisterExt.is_gpr64(each)}
        if expected.is_stack_instruction:
            general.discard(RSP)
        bits = {VECTOR_BITS.get(each - Register.ZMM0, 0) for each in written if RegisterExt.is_zmm(each)}
        is_right = size == expected.len and general <= {*op.writes} and all(op.watched & bit == bit for bit in bits)
        if not is_right and op.name not in EXCEPTIONS:
            missed.append(f"{code[:size].hex()} {mnemonic} {text}")
    assert not missed
    assert newer > 480, "the sample must hold many that only iced-x86 decodes"


@pytest.mark.parametrize(
    ("code", "text", "memory"),
    [
        ("c4e27fcbc1", "vsha512rnds2 ymm0, ymm0, xmm1", None),
        ("f30fa6e0", "rep xsha512 ", None),
        (
            "c4e2f5b44424e0",
            "vpmadd52luq ymm0, ymm1, ymmword ptr [rsp - 0x20]",
            MemoryOperand(RSP, None, False, -32, 32),
        ),
        (
            "c4e273da0510000000",
            "vsm4rnds4 xmm0, xmm1, xmmword ptr [rip + 0x10]",
            MemoryOperand(RIP, None, False, 16, 16),
        ),
        ("c4e273da44c808", "vsm4rnds4 xmm0, xmm1, xmmword ptr [rax + rcx*8 + 8]", MemoryOperand(0, 1, True, 8, 16, 8)),
    ],
)
def test_a_new_instruction_is_written_as_capstone_would(code, text, memory):
    found = decode_newer(bytes.fromhex(code), 0x1000)
    assert (found.size, f"{found.mnemonic} {found.text}") == (len(code) // 2, text)
    assert operation(found.mnemonic, found.text).memory == memory


@pytest.mark.parametrize(
    ("mnemonic", "text", "register"),
    [
        ("mulx", "rax, rbx, rsi", "rdx"),
        ("cqo", "", "rax"),
        ("xgetbv", "", "rcx"),
        ("rep stosq", "qword ptr [rdi], rax", "rax"),
    ],
)
def test_a_register_that_is_read_without_being_named_counts_as_read(mnemonic, text, register):
    assert NAMES.index(register) in operation(mnemonic, text).reads
