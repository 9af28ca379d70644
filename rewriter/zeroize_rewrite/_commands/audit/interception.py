"""Records where a thread has faulted on a library's guarded code, and redirects the thread so that it can go on."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from iced_x86 import Decoder, Instruction, Mnemonic, OpKind, Register
from zeroize_analysis.elf.structures import WORD
from zeroize_patches.x86_64.abi import CALLEE_SAVED, RED_ZONE, SCRATCH

from zeroize_rewrite._system.process import AddressSpace

_LONGEST_CALL, _PLT_ENTRY, _STACK_ALIGNMENT = 8, 16, 16
_ADDRESS_REGISTERS = (*SCRATCH, *CALLEE_SAVED, "rsp")


@dataclass(frozen=True)
class GuardedCopy:
    """Where things are in the instrumented copy, from its base."""

    guarded: Sequence[range]
    signature: bytes  # in the audit's own code; it tells the copy from any other file
    signature_address: int
    signature_offset: int
    extent: tuple[int, int]
    watch: int
    resume: int
    probe_stubs: Mapping[int, int]  # from `watch` to each function that has a probe
    spare_stubs: Sequence[int]
    spare_targets: int
    threads: int
    unwatched_calls: int
    first_bytes: Mapping[int, bytes]  # of each function that can have a breakpoint
    unwatchable: frozenset[int]  # functions that would not behave as before under a probe


@dataclass
class Interceptions:
    """Where one library's code was entered with no call open."""

    judged: Counter[int] = field(default_factory=Counter)
    unjudged: Counter[int] = field(default_factory=Counter)
    spares: list[int] = field(default_factory=list)  # the function of each spare probe that is in use
    had_threads: bool = False


def bases(copy: GuardedCopy, space: AddressSpace) -> Iterator[int]:
    """Where the copy is loaded to run natively. An emulator maps none of it as executable."""
    for mapping in space.mappings():
        place = mapping.start + copy.signature_offset - mapping.offset
        is_candidate = "x" in mapping.access and mapping.start <= place < mapping.end
        if is_candidate and space.read(place, len(copy.signature)) == copy.signature:
            yield place - copy.signature_address


def redirect_thread(
    copy: GuardedCopy, seen: Interceptions, space: AddressSpace, base: int, registers: dict[str, int], is_at_start: bool
) -> dict[str, int]:
    """Gives the new registers. `is_at_start` says that the thread cannot have run any of the code before rip."""
    address = registers["rip"] - base
    stub = None
    if address not in copy.unwatchable and _has_just_called(copy, space, base, registers, is_at_start):
        stub = copy.probe_stubs.get(address) or _spare_stub(copy, seen, space, base, address)
    if stub is not None:
        seen.judged[address] += 1
        return registers | {"rip": base + copy.watch, "r11": base + stub}
    seen.unjudged[address] += 1
    below = registers["rsp"] - RED_ZONE - WORD.size
    space.put_word(below, registers["rip"])
    return registers | {"rip": base + copy.resume, "rsp": below}


def _spare_stub(copy: GuardedCopy, seen: Interceptions, space: AddressSpace, base: int, address: int) -> int | None:
    if address not in seen.spares:
        if len(seen.spares) == len(copy.spare_stubs):
            return None
        seen.spares.append(address)
    number = seen.spares.index(address)
    space.put_word(base + copy.spare_targets + WORD.size * number, base + address)
    return copy.spare_stubs[number]


def _has_just_called(
    copy: GuardedCopy, space: AddressSpace, base: int, registers: dict[str, int], is_at_start: bool
) -> bool:
    """A probe paints below rsp and destroys r11, so in the middle of a function it would change the program."""
    rip, rsp = registers["rip"], registers["rsp"]
    back = space.word(rsp)
    is_returning = space.word(rsp - WORD.size) == rip and bool(_calls_before(space, rip))
    if is_returning or copy.extent[0] <= back - base < copy.extent[1]:
        return False
    calls = _calls_before(space, back)
    if any(_target(call, space, registers) == rip for call in calls):
        return True
    # The call came through a jump. With threads, the guard may also have come back while this one was inside.
    return is_at_start and bool(calls) and (rsp + WORD.size) % _STACK_ALIGNMENT == 0


def _calls_before(space: AddressSpace, end: int) -> list[Instruction]:
    """Each way to read the bytes before `end` as a call."""
    code = space.read(end - _LONGEST_CALL, _LONGEST_CALL)
    readings = (Decoder(64, code[-size:], ip=end - size).decode() for size in range(2, len(code) + 1))
    return [each for each in readings if each.mnemonic == Mnemonic.CALL and each.next_ip == end]


def _target(call: Instruction, space: AddressSpace, registers: dict[str, int]) -> int:
    before = registers | {"rsp": registers["rsp"] + WORD.size}
    values = {getattr(Register, name.upper()): before[name] for name in _ADDRESS_REGISTERS}
    if call.op0_kind == OpKind.REGISTER:
        return values.get(call.op0_register, 0)
    if call.op0_kind != OpKind.MEMORY:
        return _past_plt(call.near_branch_target, space)
    # For an operand that is relative to rip, the displacement is the whole address.
    scaled = values.get(call.memory_index, 0) * call.memory_index_scale
    return space.word((values.get(call.memory_base, 0) + scaled + call.memory_displacement) % (1 << 64))


def _past_plt(address: int, space: AddressSpace) -> int:
    instructions = Decoder(64, space.read(address, _PLT_ENTRY), ip=address)
    first = next((each for each in instructions if each.mnemonic != Mnemonic.ENDBR64), None)
    if first is not None and first.mnemonic == Mnemonic.JMP and first.is_ip_rel_memory_operand:
        return space.word(first.ip_rel_memory_address)
    return address
