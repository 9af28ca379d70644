"""Follows the writes to rsp in one function: how deep they go, and which of them need a mark at run time."""

from msgspec.structs import replace

from zeroize_analysis.facts import ENDLESS, MARK_STACK, NOWHERE, RED_ZONE, SWITCHES_STACK, Depth, Instruction

from .decode import RSP, Decoder, operation
from .state import LostError, PathState
from .values import AT_ENTRY, Stack, Vague, Value

_MAX_EPILOGUE = 64  # instructions from a write to rsp to the return that shows what it wrote; past that it is marked


class StackPointer:
    def __init__(self, decoder: Decoder, marks: dict[int, bool], large_frame: int) -> None:
        self._decoder, self._large_frame = decoder, large_frame
        self.marks = marks  # write to rsp -> whether its total is endless
        self.depth = AT_ENTRY.depth.plus(RED_ZONE)
        self.releases: set[int] = set()
        self.large_frames: set[int] = set()
        self._site_bits: dict[int, int] = {}

    def bit(self, site: int) -> int:
        """The bit that stands for a large frame or a call in `PathState.passed`."""
        return self._site_bits.setdefault(site, 1 << len(self._site_bits))

    def reach(self, depth: Depth) -> None:
        self.depth = self.depth.deepest(depth)

    def write(self, state: PathState, at: Instruction, value: Value) -> None:
        old = state.rsp
        if not isinstance(value, Stack):
            if not isinstance(value, Vague):
                raise LostError(SWITCHES_STACK)
            if at.mnemonic not in ("sub", "and") and (popped := self._popped_before_return(at)) is not None:
                if old.depth.is_marked:
                    self.releases.add(at.address)
                state.registers[RSP] = AT_ENTRY.moved(-popped)
                return
            if value is Vague.RELOADED:
                raise LostError("a write to rsp from memory")
            self.marks[at.address] = True
            value = old
        if at.address in self.marks:
            self.reach(old.depth.plus(RED_ZONE + MARK_STACK))
            endless = self.marks[at.address]
            place = (at.address, 0) if endless else (value.base, value.offset)
            value = Stack(*place, Depth(ENDLESS if endless else value.depth.total, NOWHERE, 0))
        elif old.depth.is_marked and _releases(at, value):
            self.releases.add(at.address)
            if value.depth.is_marked and value.depth.floating < 0:
                total = value.depth.total
                is_computed = total >= ENDLESS // 2
                floating = Depth(total, value.depth.fixed, 0)
                value = replace(value, depth=floating if is_computed else Depth(total, total, NOWHERE))
        elif value.depth.total - old.depth.total >= self._large_frame:
            self.large_frames.add(at.address)
            state.passed |= self.bit(at.address)
        if value.depth.total > old.depth.total:
            state.lowered_at = at.address
        self.move(state, value)

    def move(self, state: PathState, value: Stack) -> Stack:
        state.registers[RSP] = value
        state.reached = max(state.reached, value.depth.fixed)
        self.depth = self.depth.deepest(value.depth.plus(RED_ZONE))
        return value

    def end_probe_loop(self, state: PathState, limit: Stack) -> None:
        """Skips to the end of a stack probe, which repeats `sub rsp, 0x1000` until rsp reaches `limit`."""
        marked = state.lowered_at in self.marks
        self.move(state, replace(limit, depth=Depth(limit.depth.total, NOWHERE, 0)) if marked else limit)

    def _popped_before_return(self, at: Instruction) -> int | None:
        popped = 0
        for _ in range(_MAX_EPILOGUE):
            following = self._decoder.at(at.address + at.size)
            if following is None:
                break
            at, op = following, operation(following.mnemonic, following.text)
            if op.name == "ret":
                return popped
            if op.name in ("pop", "popfq"):
                popped += 8
            elif op.name == "add" and op.writes == (RSP,) and isinstance(op.operands[1], int):
                popped += op.operands[1]
            elif op.is_branch or op.name in ("push", "pushfq", "leave") or RSP in op.writes:
                break
        return None


def _releases(at: Instruction, rsp: Stack) -> bool:
    """Whether a write to rsp may give back what a marked one took. A step by a constant shows how far it goes."""
    op = operation(at.mnemonic, at.text)
    is_step = op.name in ("sub", "and") or (op.name == "add" and isinstance(op.operands[1], int))
    if is_step or (op.name == "lea" and op.memory is not None and op.memory.base == RSP and not op.memory.indexed):
        return rsp.depth.floating < 0
    return True
