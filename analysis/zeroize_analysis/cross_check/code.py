"""The file's code as the second walk reads it: angr's blocks, iced-x86's instructions, and the unwind table."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property

import iced_x86
from iced_x86 import FlowControl, Instruction, Mnemonic, OpKind, Register

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import FrameDescription, UnwindTables

from .flow import ControlFlow, LoaderSlot
from .stack import RSP, WORD, StackRegisters, step

_PADDING = (Mnemonic.NOP, Mnemonic.INT3)
_LONGEST_PLT_ENTRY = 3  # instructions: endbr64, mold's load of an index, and the jump


class RecoveredCode:
    def __init__(
        self,
        image: Image,
        frames: UnwindTables,
        flow: ControlFlow,
        functions: Collection[int],
        tail_jumps: Collection[int],
    ) -> None:
        """`tail_jumps` are where the first walk ends a function. Only the cut is taken from it, and no target."""
        self.tail_jumps = tail_jumps
        self.image, self.frames, self.flow, self.functions = image, frames, flow, functions
        self._decoder = iced_x86.Decoder(64, image.data)
        symbols = (symbol for symbol in (*image.symbols, *image.local_symbols) if symbol.defined)
        self._described = {symbol.value for symbol in symbols} | {frame.start for frame in frames.all}
        self._edges = {edge for frame in frames.all for edge in (frame.start, frame.end)}
        self._starts: dict[int, set[int]] = {}  # of the instructions in each FDE
        self._exported = {symbol.value for _, symbol in image.exports}

    def at(self, address: int) -> Instruction:
        if not self.image.is_code(address):
            return Instruction()  # which is invalid
        self._decoder.position, self._decoder.ip = self.image.offset(address), address
        return self._decoder.decode()

    def run(self, start: int, end: int) -> list[Instruction]:
        found = [self.at(start)]
        while found[-1].next_ip < end and not found[-1].is_invalid:
            found.append(self._decoder.decode())
        return found

    def slot_of(self, branch: Instruction) -> int | None:
        """The loader's slot that a call or jump goes through, by its own operand or by a PLT entry."""
        if branch.op0_kind != OpKind.NEAR_BRANCH64:
            return self._operand_slot(branch)
        if branch.near_branch_target in self.flow.slots:  # a function of the file that counts as an import
            return int(branch.near_branch_target)
        return None if branch.near_branch_target in self._exported else self._plt_slot(branch.near_branch_target)

    def slot(self, cell: int) -> LoaderSlot:
        return self.flow.slots[cell]

    def leaves_function(self, jump: Instruction, target: int) -> bool:
        """Only a convention tells a function from a cold part. Any other target is walked as part of this one."""
        return target in self.functions and (target in self._exported or jump.ip in self.tail_jumps)

    def swaps_return_address(self, address: int) -> bool:
        """Whether the code here overwrites its return address, as the middle of a retpoline does."""
        first = self.at(address)
        is_store = first.mnemonic == Mnemonic.MOV and first.op0_kind == OpKind.MEMORY
        operand = first.memory_base, first.memory_index, first.memory_displacement
        return is_store and operand == (RSP, Register.NONE, 0)

    def learns_own_address(self, call: Instruction) -> bool:
        """A call to the next instruction, unless another function begins there."""
        return call.is_call_near and call.near_branch_target == call.next_ip and call.next_ip not in self._edges

    def is_retpoline(self, address: int) -> bool:
        first = self.at(address)
        return first.is_call_near and self.swaps_return_address(first.near_branch_target)

    def drops_return_address(self, address: int) -> bool:
        registers: StackRegisters = {RSP: WORD}
        step(first := self.at(address), registers)
        return not first.is_stack_instruction and registers == {RSP: 0}

    def labels_of(self, jump: int) -> set[int]:
        """Where relocations lead inside a jump's function or its cold part, and the jump's frame is in place."""
        here, found = self.frames.at(jump), set[int]()
        if here is None:
            return found
        pointers, pending = self.flow.pointers, [*self._cells_into.get(here.start, ())]
        cells = set(pending)
        while pending:
            cell = pending.pop()
            label, there = pointers[cell], self.frames.at(pointers[cell])
            if there is None or not (there is here or self._is_cold_part(there, here)):
                continue
            if there.row(label).depth == here.row(jump).depth and label != here.start:
                found.add(label)
            pending += (neighbours := {cell - WORD, cell + WORD} & pointers.keys() - cells)
            cells |= neighbours
        return found

    @cached_property
    def _cells_into(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for cell, target in self.flow.pointers.items():
            if (frame := self.frames.at(target)) and target != frame.start:
                found[frame.start].append(cell)
        return found

    def landing_pads(self, call: int) -> Iterator[tuple[int, int]]:
        """Where an exception from this call lands, and how many bytes of arguments the unwinder pops first."""
        if frame := self.frames.at(call):
            for each in frame.landing_ranges:
                if each.start <= call < each.end:
                    yield each.landing_pad, frame.row(call).pushed_arguments

    def unreached_around(self, jump: int) -> list[int]:
        """The code of a jump's function that angr found no way to, and that has the jump's frame."""
        frame, unreached = self.frames.at(jump), self.flow.unreached
        if frame is None:
            return []
        pads = {each.landing_pad for each in frame.landing_ranges}
        inside = unreached[bisect_left(unreached, frame.start) : bisect_left(unreached, frame.end)]
        own = (at for at in inside if at not in pads and not self.is_retpoline(at))
        return [at for at in own if frame.row(at).depth == frame.row(jump).depth]

    def why_no_return(self, call: Instruction) -> str | None:
        """What shows that the bytes after a call are not its continuation, whatever the callee seems to do."""
        following, frame = self._past_padding(call.next_ip), self.frames.at(call.ip)
        if frame is None:
            is_other_code = following in self._described or self.at(following).is_invalid
            return "another function follows the call" if is_other_code else None
        if following >= frame.end:
            return "the unwind table ends the function at this call"
        # Hand-written rules often come before the instruction that they describe.
        if frame.row(call.ip).depth != frame.row(following).depth and not _raises_rsp(self.at(call.next_ip)):
            return "the unwind table gives the code after this call another frame"
        return None

    def why_not_taken(self, jump: Instruction, target: int) -> str | None:
        """A path that cannot happen has no code, so a compiler's label for it lies where other code begins."""
        if target not in self._edges or (here := self.frames.at(jump.ip)) is None or here.start <= target < here.end:
            return None
        following = self._past_padding(target)
        there = self.frames.at(following)
        if there is None:
            is_last = target == here.end and not self.image.is_code(following)
            return "the code ends where this jump leads" if is_last else None
        is_function = following == there.start and there.row(following).depth == WORD
        may_be_empty = is_function or target == here.end or jump.mnemonic == Mnemonic.JA
        return self._in_another_frame(jump, following) if may_be_empty else None

    def _past_padding(self, address: int) -> int:
        while address not in self._described and (padding := self.at(address)).mnemonic in _PADDING:
            address = padding.next_ip
        return address

    def impossible_cases(self, jump: Instruction, targets: Collection[int]) -> dict[int, str]:
        """angr may read past the end of a table, and a compiler points a case that cannot happen anywhere."""
        here = self.frames.at(jump.ip)
        if here is None or len(targets) < 2:
            return {}
        found = {}
        for target in targets:
            there = self.frames.at(target)
            if there is None or (target == here.end and there.row(target).depth == WORD):
                found[target] = "the unwind table puts a case of this jump outside its function"
            elif target not in self._instruction_starts(there.start, there.end):
                found[target] = "a case of this jump lies inside an instruction"
            elif why := self._in_another_frame(jump, target):
                found[target] = why
            elif there is not here and there.start not in targets and not self._is_part_of(here, there):
                found[target] = "the unwind table puts a case of this jump in the middle of another function"
        if found.keys() - {here.end}:
            outside = (target for target in targets if target not in found and not here.start <= target < here.end)
            found |= dict.fromkeys(outside, "angr reads past this jump's table, and finds cases in other functions")
        return found

    def functions_elsewhere(self, jump: Instruction, targets: Collection[int]) -> dict[int, str]:
        """Rules out, for a jump with a frame and no FDE, the functions beyond the symbols on either side of it."""
        if self.frames.at(jump.ip):
            return {}
        start = max((at for at in self._described if at <= jump.ip), default=0)
        end = min((at for at in self._described if at > jump.ip), default=self.image.end)
        outside = (target for target in targets if target in self.functions and not start <= target < end)
        return dict.fromkeys(outside, "angr reads past this jump's table, and finds other functions")

    def _in_another_frame(self, jump: Instruction, target: int) -> str | None:
        here, there = self.frames.at(jump.ip), self.frames.at(target)
        is_guess = jump.flow_control == FlowControl.INDIRECT_BRANCH or there is not here
        if is_guess and here and there and here.row(jump.ip).depth != there.row(target).depth:
            return "the unwind table gives a target of this jump another frame"
        return None

    def _is_part_of(self, function: FrameDescription, other: FrameDescription) -> bool:
        """A `.cold` part begins inside a frame, or its function branches into it."""
        if other.row(other.start).depth != WORD:
            return True
        branches = (each for each in self.run(function.start, function.end) if not each.is_call_near)
        return any(other.start <= each.near_branch_target < other.end for each in branches)

    def _is_cold_part(self, other: FrameDescription, function: FrameDescription) -> bool:
        """A cold part branches back into its function, or begins inside a frame and has the next unwind record."""
        if any(function.start < each.near_branch_target < function.end for each in self.run(other.start, other.end)):
            return True
        is_next = other.record == function.record + 4 + self.image.unpack("<I", function.record)[0]
        return is_next and other.row(other.start).depth != WORD

    def _instruction_starts(self, start: int, end: int) -> set[int]:
        if start not in self._starts:
            self._starts[start] = {instruction.ip for instruction in self.run(start, end)}
        return self._starts[start]

    def _operand_slot(self, branch: Instruction) -> int | None:
        is_slot = branch.is_ip_rel_memory_operand and branch.ip_rel_memory_address in self.flow.slots
        return branch.ip_rel_memory_address if is_slot else None

    def _plt_slot(self, address: int) -> int | None:
        for _ in range(_LONGEST_PLT_ENTRY):
            found = self.at(address)
            if found.is_jmp_near_indirect:
                cell = self._operand_slot(found)
                return cell if cell is not None and self.slot(cell).target is not None else None
            loads_index = found.op0_register == Register.R11D and found.op1_kind == OpKind.IMMEDIATE32
            if found.mnemonic != Mnemonic.ENDBR64 and not loads_index:
                break
            address = found.next_ip
        return None


def _raises_rsp(instruction: Instruction) -> bool:
    return instruction.mnemonic in (Mnemonic.POP, Mnemonic.LEAVE) or instruction.op0_register == RSP
