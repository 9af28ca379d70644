"""Which parts of a result the code at one return address may read.

That depends on nothing but the code that runs from there, so it holds whoever else calls the library.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from iced_x86 import Code, FlowControl, Instruction, Register

from zeroize_analysis.elf.structures import IFUNC
from zeroize_analysis.x86_64.iced import decode_at
from zeroize_analysis.x86_64.thunks import drops_return_address

from .c_calls import Preparation, is_standard
from .calling_file import CallingFile
from .frames import AT_RETURN_SITE, IN_CALLEE, Base, Frame, Place, Popped, frame_after, touches_frame
from .parts import ARGUMENT_PARTS, EVERY_PART, RAX, Effect, effect_of

# Past any of these, every part that is still undecided counts as read.
_MOST_STEPS, _MOST_NESTED, _LARGEST_FRAME = 600, 6, 1 << 24
_STEPS_KEPT = 1 << 16


class Hop(NamedTuple):
    """Where the caller's own return address and saved rbp lie."""

    is_from_rbp: bool  # or else from rsp, as either is at the return site
    return_address: int
    saved_rbp: int | None  # None if rbp stays as it is


class ReturnSite(NamedTuple):
    read: int
    passed_on: int  # to the caller's own caller, whose return site decides
    hop: Hop | None
    support: CallingFile | None  # another file whose code was followed, and which must therefore be the same


class _Step(NamedTuple):
    instruction: Instruction
    effect: Effect
    touches_frame: bool


class _Position(NamedTuple):
    file: CallingFile
    address: int
    frame: Frame


class _Path(NamedTuple):
    at: _Position
    above: tuple[_Position, ...] = ()
    preparation: Preparation = Preparation()


class ResultLiveness:
    def __init__(self, library: CallingFile, definer: Callable[[str], CallingFile | None]) -> None:
        """`definer` gives the file that exports a name, if there is just one and its code may be followed."""
        self.library, self.definer = library, definer
        self.step = lru_cache(_STEPS_KEPT)(_decode)
        self.steps_taken = 0

    def at(self, file: CallingFile, site: int) -> ReturnSite:
        return _Exploration(self, file, site).run()


def _decode(file: CallingFile, address: int) -> _Step:
    instruction = decode_at(file.image, address)
    return _Step(instruction, effect_of(instruction), touches_frame(instruction))


class _Exploration:
    def __init__(self, liveness: ResultLiveness, file: CallingFile, site: int) -> None:
        self._liveness, self._file, self._site = liveness, file, site
        self._pending = [(_Path(_Position(file, site, AT_RETURN_SITE)), EVERY_PART)]
        self._read = self._passed_on = 0
        self._hops: set[Hop | None] = set()
        self._support: CallingFile | None = None

    def run(self) -> ReturnSite:
        seen: dict[_Path, int] = {}
        while self._pending and len(seen) < _MOST_STEPS:
            path, undecided = self._pending.pop()
            if undecided := undecided & ~(self._read | seen.get(path, 0)):
                seen[path] = seen.get(path, 0) | undecided
                self._advance(path, undecided)
        self._liveness.steps_taken += len(seen)
        for _, undecided in self._pending:
            self._read |= undecided
        hop = next(iter(self._hops)) if len(self._hops) == 1 else None
        read = self._read if hop else self._read | self._passed_on
        passed_on = self._passed_on & ~read
        return ReturnSite(read, passed_on, hop if passed_on else None, self._support)

    def _advance(self, path: _Path, undecided: int) -> None:
        file, address, frame = path.at
        instruction, effect, moves = self._liveness.step(file, address)
        flow = instruction.flow_control
        self._read |= undecided & (EVERY_PART if instruction.is_invalid else effect.reads)
        undecided &= ~effect.replaces
        if flow == FlowControl.RETURN:
            return self._return(path, undecided if instruction.code == Code.RETNQ else self._give_up(undecided))
        if flow == FlowControl.EXCEPTION:
            return None
        if instruction.is_call_near or instruction.is_call_near_indirect:
            return self._call(path, instruction, undecided)
        if instruction.near_branch_target or flow == FlowControl.INDIRECT_BRANCH:
            if entered := self._enter(path, instruction, undecided, EVERY_PART):
                self._pending.append((path._replace(at=_Position(*entered, frame)), undecided))
            if flow in (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.INDIRECT_BRANCH):
                return None
        elif flow != FlowControl.NEXT and instruction.code not in (Code.SYSCALL, Code.INT3):
            self._give_up(undecided)
        at = _Position(file, instruction.next_ip, frame_after(instruction, frame) if moves else frame)
        preparation = path.preparation.after(file.image, instruction, effect.changes)
        return self._pending.append((_Path(at, path.above, preparation), undecided))

    def _give_up(self, undecided: int) -> int:
        self._read |= undecided
        return 0

    def _call(self, path: _Path, instruction: Instruction, undecided: int) -> None:
        file, _, frame = path.at
        is_tls_descriptor = instruction.memory_base == Register.RAX and not instruction.memory_displacement
        entered = self._enter(path, instruction, undecided, EVERY_PART if is_tls_descriptor else ARGUMENT_PARTS)
        if entered is None:
            return
        undecided &= EVERY_PART if entered[0] is file else ARGUMENT_PARTS
        if entered[0] is file and drops_return_address(file.image, entered[1]):  # the thunk that stands for `ret`
            at = _Position(file, decode_at(file.image, entered[1]).next_ip, frame)
            self._pending.append((path._replace(at=at), undecided))
        elif len(path.above) < _MOST_NESTED:
            above = (*path.above, _Position(file, instruction.next_ip, frame._replace(has_new_top=False)))
            self._pending.append((path._replace(at=_Position(*entered, IN_CALLEE), above=above), undecided))
        else:
            self._give_up(undecided)

    def _enter(
        self, path: _Path, branch: Instruction, undecided: int, unknown_reads: int
    ) -> tuple[CallingFile, int] | None:
        """Where a branch leads, if the path goes on there. Otherwise it records what the code there may read."""
        file, liveness, target = path.at.file, self._liveness, branch.near_branch_target
        cell = branch.ip_rel_memory_address if branch.is_ip_rel_memory_operand else 0
        slot = file.slot_of(target) if target else cell
        if slot is None:
            return file, target
        name = file.name_in(slot)
        if name and (name in file.glibc_imports or is_standard(name, bool(file.glibc_imports))):
            self._read |= undecided & path.preparation.read_by(name)
            return None
        other = liveness.definer(name) if name else None
        symbol = other.exports.get(name) if other and name else None
        is_vouched_for = other in (self._file, liveness.library, self._support) or self._support is None
        if other is None or symbol is None or symbol.type == IFUNC or not is_vouched_for:
            self._read |= undecided & unknown_reads
            return None
        if other not in (self._file, liveness.library):
            self._support = other
        return other, symbol.value

    def _return(self, path: _Path, undecided: int) -> None:
        frame, main = path.at.frame, self._file.main
        if frame.has_new_top or (path.above and frame.rsp != IN_CALLEE.rsp):
            self._give_up(undecided)
        elif path.above:
            self._pending.append((path._replace(at=path.above[-1], above=path.above[:-1]), undecided))
        elif main and main[0] < self._site <= main[1]:
            self._read |= undecided & RAX
        elif undecided:
            self._passed_on |= undecided
            self._hops.add(_hop(frame))


def _hop(frame: Frame) -> Hop | None:
    rsp, rbp = frame.rsp, frame.rbp
    if rsp is None or rsp.offset % 8 or not 0 <= rsp.offset < _LARGEST_FRAME:
        return None
    if rbp == Place(Base.RBP, 0):
        return Hop(rsp.base is Base.RBP, rsp.offset, None)
    if isinstance(rbp, Popped) and rbp.place.base is rsp.base and 0 <= rbp.place.offset < rsp.offset:
        return Hop(rsp.base is Base.RBP, rsp.offset, rbp.place.offset)
    return None
