"""Finds room for a jump around an instruction, by moving its neighbours along with it."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import iced_x86
from msgspec.structs import replace

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import FrameDescription
from zeroize_analysis.facts import Instruction, Program

from .decode import RBP, RIP, RSP, Decoder, Register, operation
from .iced import LONGEST_INSTRUCTION, NEAR_JUMP_SIZE, decode_at
from .thunks import retpoline_at, retpoline_called

_SHORT_JUMP_SIZE, _SHORT_REACH = 2, 128
_FLAGS_LOOKAHEAD = 24
_SETS_FLAGS = ("ret", "call", "cmp", "test", "add", "sub", "and", "or", "xor", "neg")
_IGNORES_FLAGS = re.compile(
    r"v?mov.*|lea|push|pop|leave|nop|xchg|not|bswap|v?p?xorp?[sd]?|vzero.*|rorx|vp(?!test|cmp.str)\w+"
)


class Window(NamedTuple):
    """Instructions that control enters only at the first, and any padding after them that the jump overwrites."""

    instructions: tuple[Instruction, ...]
    padding: int = 0
    island: int | None = None  # if only a short jump fits: its target, inside another window

    @property
    def start(self) -> int:
        return self.instructions[0].address

    @property
    def end(self) -> int:
        return self.instructions[-1].address + self.instructions[-1].size + self.padding


class Room:
    def __init__(self, image: Image, program: Program, headed: Collection[int] = ()) -> None:
        """`headed` are the functions whose first bytes may be given up for a jump."""
        self._image, self._decoder, self._program = image, Decoder(image, LONGEST_INSTRUCTION), program
        # Other edits may change these where they are.
        self._calls = {c.address for f in program.functions.values() for c in f.calls if c.route != "pointer"}
        self._found: dict[int, list[Window]] = {}
        self._moved_calls: set[int] = set()
        self._islands: set[int] = set()  # their bytes
        self._headed = headed

    def admit(self, instructions: Collection[int], joins: Collection[int]) -> None:
        """Lets windows lie in more code than the program's. No other edit changes that, so its jumps may move too."""
        old = self._program
        leaders = old.leaders.union(joins)
        self._program = replace(
            old, instructions=old.instructions.union(instructions), joins=old.joins.union(joins), leaders=leaders
        )

    def entry_patch_site(self, function: int) -> int:
        """Where the jump for a function's first bytes goes. An indirect branch must still find `endbr64`."""
        first = self._decoder.at(function)
        return function + first.size if first and first.mnemonic == "endbr64" else function

    def fits_entry_patch(self, function: int, frame: FrameDescription | None) -> bool:
        """Whether a jump fits at a function's start. No window grows back past that place, so one begins there."""
        site, previous = self.entry_patch_site(function), self._before(function)
        if previous and not _ends_block(previous) and previous.mnemonic not in ("ud2", "hlt", "int3"):
            return False  # other code runs on into it, and may count on any register
        first = self._movable(site)
        return first is not None and (self.fits(site) or self._moves_call_too(function, first, frame))

    def _moves_call_too(self, function: int, first: Instruction, frame: FrameDescription | None) -> bool:
        """Moves both of `push rax; call f`. The call then returns to added code, where nothing can be caught."""
        functions, site = self._program.functions, first.address + first.size
        call = next((each for each in functions[function].calls if each.address == site), None)
        found = self._decoder.at(site)
        if call is None or found is None or call.is_tail or call.route == "pointer" or len(call.functions) != 1:
            return False
        if (
            site in self._program.leaders
            or (frame and frame.landing_ranges)
            or functions[call.functions[0]].needs_caller
        ):
            return False
        self._moved_calls.add(site)
        self._found[first.address] = [Window((first, found))]
        return True

    def fits(self, site: int) -> bool:
        if site not in self._found:
            self._found[site] = self._windows(site)
        return bool(self._found[site])

    def moves_call(self, site: int) -> bool:
        return site in self._moved_calls

    @cached_property
    def _leaf_calls(self) -> dict[int, Instruction | None]:
        """The calls to leaf functions, by return address. They need no stub and throw nothing, so they can move."""
        functions = self._program.functions
        calls = (c for f in functions.values() for c in f.calls if c.route == "direct" and not c.is_tail)
        calls = (c for c in calls if not any(at in self._headed for at in c.functions))
        to_leaves = (c for c in calls if not any(functions[at].calls for at in c.functions))
        return {call.address + call.size: self._decoder.at(call.address) for call in to_leaves}

    def fits_rsp_write(self, site: int) -> bool:
        """The added code works out the new rsp before the instruction runs."""
        found = self._decoder.at(site)
        if found is None:
            return False
        op = operation(found.mnemonic, found.text)
        is_plain = op.name in ("mov", "lea", "add", "sub", "and") and op.operands[0] == Register(RSP, 8)
        is_plain |= op.name == "xchg" and op.memory is None and Register(RSP, 8) in op.operands
        return (op.name == "leave" or (is_plain and not (op.memory and op.memory.base == RIP))) and self.fits(site)

    def jump_target(self, site: int) -> str | None:
        """The operand that holds an indirect jump's target, or None if it cannot be read once rsp is lower."""
        found = self._decoder.at(site)
        if found is None or not self.fits(site):
            return None
        op = operation(found.mnemonic, found.text)
        if isinstance(target := op.operands[0], int):
            retpoline = retpoline_called(self._image, target) or retpoline_at(self._image, target)
            return retpoline.register if retpoline else None
        if (address := self.refers_to(found)) is not None:
            return f"qword ptr [rip + @{address:#x}]"
        in_red_zone = op.memory is not None and op.memory.base == RSP and op.memory.displacement < 0
        return None if in_red_zone or ":" in found.text else found.text

    def ending_in_call(self, site: int) -> Window | None:
        """A call through a pointer, with as many instructions before it as make room for a direct call."""
        call = self._pointer_call(site)
        if call is None:
            return None
        window = Window((call,))
        while window.end - window.start < NEAR_JUMP_SIZE:
            previous = None if window.start in self._program.leaders else self._before(window.start)
            if previous is None or _ends_block(previous) or self.refers_to(previous) in self._program.taken:
                return None
            window = Window((previous, *window.instructions))
        return window

    def fits_call(self, site: int) -> bool:
        """Makes room for a detour that ends with a call through a pointer."""
        if site not in self._found:
            window, call = self.ending_in_call(site), self._pointer_call(site)
            self._found[site] = [window] if window else self._with_island(Window((call,))) if call else []
        return bool(self._found[site])

    def _pointer_call(self, site: int) -> Instruction | None:
        call = self._decoder.at(site)
        return call if call and self.direct_target(site) is None and ":" not in call.text else None

    def direct_target(self, site: int) -> int | None:
        """Where a call or jump leads, unless it reads that from memory."""
        found = decode_at(self._image, site)
        return found.near_branch_target if found.op0_kind == iced_x86.OpKind.NEAR_BRANCH64 else None

    def only_jumps_through_slot(self, plt: int) -> bool:
        """Whether a PLT entry does nothing else, so that a stub may make that jump itself."""
        found = decode_at(self._image, plt)
        if found.mnemonic == iced_x86.Mnemonic.ENDBR64:
            found = decode_at(self._image, found.next_ip)
        return bool(found.mnemonic == iced_x86.Mnemonic.JMP and found.is_ip_rel_memory_operand)

    def may_use_arguments(self, frame: FrameDescription | None) -> bool:
        """Whether a function that could not be walked has an instruction that reads up the stack or jumps away."""
        address = frame.start if frame else 0
        while frame and address < frame.end and (found := self._decoder.at(address)):
            op, address = operation(found.mnemonic, found.text), address + found.size
            if op.memory and op.memory.base in (RSP, RBP) and (op.memory.displacement >= 0 or op.memory.indexed):
                return True
            if op.name[0] == "j" and not frame.start <= (self.direct_target(found.address) or 0) < frame.end:
                return True
        return frame is None or address < frame.end

    @staticmethod
    def refers_to(instruction: Instruction) -> int | None:
        memory = operation(instruction.mnemonic, instruction.text).memory
        return instruction.address + instruction.size + memory.displacement if memory and memory.base == RIP else None

    def needs_flags(self, address: int) -> bool:
        """Whether the flags that reach this instruction may be read."""
        for _ in range(_FLAGS_LOOKAHEAD):
            found = self._decoder.at(address)
            name = operation(found.mnemonic, found.text).name if found else ""
            if name in _SETS_FLAGS:
                return False
            if found is None or not _IGNORES_FLAGS.fullmatch(name):
                break
            address += found.size
        return True

    def windows(self, sites: Collection[int]) -> list[Window]:
        """The windows of the sites that fit. Windows that would overlap are merged."""
        merged: list[Window] = []
        for window in sorted({window for site in sites if self.fits(site) for window in self._found[site]}, key=_order):
            if merged and window.start < merged[-1].end:
                earlier = merged.pop()
                instructions = tuple(sorted({*earlier.instructions, *window.instructions}, key=lambda i: i.address))
                last = max(earlier, window, key=lambda each: each.end)
                window = Window(
                    instructions, last.padding, earlier.island if last.end - earlier.start < NEAR_JUMP_SIZE else None
                )
            merged.append(window)
        return merged

    def _windows(self, site: int) -> list[Window]:
        first = self._decoder.at(site)
        if first is None or not (self._movable(site) or self._is_retpoline(first)):
            return []
        if window := self._grown(first, NEAR_JUMP_SIZE):
            return [window]
        if first.size == 1 and site not in self._program.joins and (call := self._leaf_calls.get(site)):
            self._moved_calls.add(call.address)
            return [Window((call, first))]
        short = self._grown(first, _SHORT_JUMP_SIZE)
        return self._with_island(short) if short else []

    def _with_island(self, short: Window) -> list[Window]:
        reach = range(short.start + _SHORT_JUMP_SIZE - _SHORT_REACH, short.start + _SHORT_JUMP_SIZE + _SHORT_REACH)
        for address in (*range(short.start - 1, reach.start + NEAR_JUMP_SIZE, -1), *range(short.end, reach.stop)):
            host = self._grown(start, 2 * NEAR_JUMP_SIZE) if (start := self._movable(address)) else None
            if host and (host.end <= short.start or host.start >= short.end):
                island = range(host.end - NEAR_JUMP_SIZE, host.end)
                if self._islands.isdisjoint(island) and island.start in reach:
                    self._islands.update(island)
                    return [host, short._replace(island=island.start)]
        return []

    def _grown(self, first: Instruction, size: int) -> Window | None:
        window, leaders = Window((first,)), self._program.leaders
        while (missing := size - (window.end - window.start)) > 0:
            goes_on = not _ends_block(window.instructions[-1])
            if goes_on and window.end not in leaders and (following := self._movable(window.end)):
                window = Window((*window.instructions, following))
            elif not goes_on and self._padding(window.end) >= missing:
                window = window._replace(padding=missing)
            elif window.start not in leaders and (previous := self._before(window.start)):
                window = Window((previous, *window.instructions))
            else:
                return None
        return window

    def _is_retpoline(self, instruction: Instruction) -> bool:
        is_call = instruction.mnemonic == "call" and instruction.text.startswith("0x")
        return is_call and instruction.address not in self._calls

    def _padding(self, address: int) -> int:
        end, program = address, self._program
        while end - address < 2 * NEAR_JUMP_SIZE and end not in program.instructions and end not in program.leaders:
            found = self._decoder.at(end)
            if found is None or operation(found.mnemonic, found.text).name not in ("nop", "int3"):
                break
            end += found.size
        return end - address

    def _movable(self, address: int) -> Instruction | None:
        found = self._decoder.at(address) if address in self._program.instructions else None
        if found is None or address in self._calls:
            return None
        name = operation(found.mnemonic, found.text).name
        is_fixed = name in ("call", "endbr64", "xbegin", "syscall") or name.startswith("loop") or "cxz" in name
        return None if is_fixed else found

    def _before(self, address: int) -> Instruction | None:
        candidates = map(self._movable, range(address - LONGEST_INSTRUCTION, address))
        return next((found for found in candidates if found and found.address + found.size == address), None)


def _order(window: Window) -> tuple[int, int, int]:
    return window.start, window.end, window.island or 0


def _ends_block(instruction: Instruction) -> bool:
    return operation(instruction.mnemonic, instruction.text).name in ("jmp", "ret")
