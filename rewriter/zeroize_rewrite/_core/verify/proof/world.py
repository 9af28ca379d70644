"""What the proof takes as given: the processors, the caller, the function, the kernel and other calls' frames."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from zeroize_patches.specs import Settings

from zeroize_rewrite._core.verify.breach import BreachError
from zeroize_rewrite._core.verify.contracts import FLOOR

from .bookkeeping import Floors
from .paths import Explorer
from .semantics import AREA_WITH_TILES, LARGEST_AREA, peer_word, register_area
from .state import BASE, HIGHEST_ADDRESS, RED_ZONE, RSP, Flags, ProcessorKind, SymbolicState, Write, secret_registers
from .terms import (
    TRUE,
    WORD,
    ZERO,
    Statement,
    Sum,
    at_least,
    either,
    every,
    negation,
    remainder,
    shared_solver,
    unknown,
    within,
)

PROCESSORS = (
    ProcessorKind("SSE2 without XSAVE", 16, has_xsave=False, has_avx=False),
    ProcessorKind("SSE2", 16, has_avx=False),
    ProcessorKind("SSE2 with AVX switched off", 16),
    ProcessorKind("AVX", 32),
    ProcessorKind("AVX-512", 64),
    ProcessorKind("AVX-512 with APX and AMX", 64, has_apx=True, has_amx=True),
    ProcessorKind("Valgrind", 32, is_valgrind=True),
)
UNDER_RUN = ProcessorKind("AVX under run", 32, is_under_run=True)
SCRATCH = (0, 1, 2, 6, 7, 8, 9, 10, 11)
LINKAGE = 16  # the return address and rbp
FRAME_SIZE = 48  # of a tracked frame
FURTHEST_FLOOR = 1 << 30  # below its frame
# The kernel aligns the register area to 64 bytes, always writes its first 416, and puts rt_sigframe below it.
_AREA_ALIGNMENT, _ALWAYS_WRITTEN, _SIGFRAME = 64, 416, 456
# With AVX it also writes these, from the start of that area: the general registers, and all up to the end of ymm15.
_WRITTEN_WITH_AVX = (-416, -216), (464, 832)
_LOWEST_STACK = 1 << 16  # Linux maps nothing below this
# How far a call may start below a trail that it follows, and a search for signal frames may look beyond the last.
_BELOW_OTHER_FLOOR, _BEYOND_SIGNALS = 64, 1024

_FLOOR_DEPTH = unknown("how far a floor lies below its frame", 0, FURTHEST_FLOOR)
RETURN_ADDRESS = unknown("the return address", 0, HIGHEST_ADDRESS)


class Returned(NamedTuple):
    """The function is done. It could use the stack from `floor` up, and `wires` were put below that."""

    state: SymbolicState
    floor: Sum
    wires: tuple[Write, ...]


class Circumstance(NamedTuple):
    name: str
    state: SymbolicState
    lowest: Sum  # that the added code may write
    clean_from: Sum  # each byte from here up must end zero or untouched


class World:
    def __init__(self, explorer: Explorer, settings: Settings) -> None:
        self.explorer, self.settings, self._solver = explorer, settings, shared_solver()
        # No call's floor and no signal frame lies lower.
        self.deepest = unknown("the deepest", _LOWEST_STACK + settings.handler_allowance, HIGHEST_ADDRESS)
        self.top = self.deepest  # the caller's rsp before its call
        self._peers = settings.group.peers if settings.group else 0
        first_peer = explorer.code.bookkeeping["peer_0"]
        explorer.semantics.peers = range(first_peer, first_peer + 16 * self._peers, 8)
        explorer.semantics.must_sweep = explorer.code.bookkeeping["must_sweep"]
        self.given = TRUE  # of the parameters

    def use(self, parameters: Mapping[str, Sum], depth: Sum, given: Statement = TRUE) -> None:
        self.given = given
        self.explorer.semantics.parameters = parameters
        self.top = self.deepest + unknown("stack to spare", 0, HIGHEST_ADDRESS) + depth

    def called(self, processor: ProcessorKind, start: int, copied: int = 0) -> SymbolicState:
        """As the caller leaves it. All that the caller has is secret but its rsp and the return address."""
        general, others = secret_registers("caller")
        state = SymbolicState(self._solver, processor, BASE + start, [*general], others)
        state.general[RSP] = self.top - 8
        state.assume(self.given)
        words = [RETURN_ADDRESS, *map(stack_argument, range(0, copied, 8))]
        state.stack = tuple(
            Write(self.top + 8 * (n - 1), self.top + 8 * n, word, word.is_secret, True) for n, word in enumerate(words)
        )
        return state

    @property
    def is_from_inside(self) -> Statement:
        code = self.explorer.code
        return every(at_least(RETURN_ADDRESS, BASE + code.image.start + 1), at_least(BASE + code.end, RETURN_ADDRESS))

    @property
    def is_from_member(self) -> Statement:
        """Of its group, wherever the constructor has said that those lie."""
        ends_and_sizes = ((peer_word(2 * number), peer_word(2 * number + 1)) for number in range(self._peers))
        return either(*(within(remainder(end - RETURN_ADDRESS, WORD), ZERO, size) for end, size in ends_and_sizes))

    @property
    def is_not_from_a_frame(self) -> Statement:
        """A mark may otherwise lower the floor of the frame on rbp, which only emulation checks."""
        low, high = (BASE + self.explorer.code.bookkeeping[name] for name in ("tracked_frames", "frameless_code"))
        return negation(within(RETURN_ADDRESS, low, high + 1))

    @property
    def is_from_outside(self) -> Statement:
        image = self.explorer.code.image
        end = image.end + -image.end % 4096
        return either(at_least(BASE + image.start, RETURN_ADDRESS), at_least(RETURN_ADDRESS, BASE + end + 1))

    def signal_room(self, processor: ProcessorKind) -> int:
        """The most that one signal frame and its handler take below a red zone."""
        area = AREA_WITH_TILES if processor.has_amx else LARGEST_AREA
        return area + _AREA_ALIGNMENT + _SIGFRAME + self.settings.handler_allowance

    def expect(
        self, processor: ProcessorKind, has_signals: bool, own_floor: Sum = ZERO, may_follow_trail: bool = False
    ) -> None:
        """Sets the explorer up for the next runs."""
        self.explorer.semantics.floors = Floors(self.deepest, own_floor, may_follow_trail)
        self.explorer.semantics.lowest_magic = self.deepest if has_signals else None
        self.explorer.landmarks = (self.deepest - _BELOW_OTHER_FLOOR, self.lowest_of_all(processor))

    def lowest_of_all(self, processor: ProcessorKind) -> Sum:
        return self.deepest - self.signal_room(processor) - _BEYOND_SIGNALS

    def after_function(self, entered: SymbolicState, floor: Sum, arguments_end: Sum, frame: Sum | None) -> Returned:
        """The function has filled the scratch registers and its stack with secrets, and is about to return.

        In a tracked `frame`, marks have lowered the floor by any amount, and taken the tripwire along.
        """
        state, lowered = entered.fork(), floor if frame is None else frame - _FLOOR_DEPTH
        if frame is not None:
            entered.require(at_least(floor, frame - FURTHEST_FLOOR), "its frame reserves too much")
        # It may as well have used the gap above its arguments, and then more shapes end alike.
        own = self.top - LINKAGE - (0 if frame is None else FRAME_SIZE)
        arguments_end = own if entered.proves(at_least(own, arguments_end)) else arguments_end
        kept: dict[tuple[Sum, Sum], Write] = {}
        wires: dict[Sum, Write] = {}
        for write in entered.stack:
            value, depth = write.value, floor - write.low
            if write.is_reading and value != RETURN_ADDRESS:
                continue
            if value is not None and not value.terms and not depth.terms and depth.constant > 0:
                wires[depth] = Write(lowered - depth, lowered - depth + (write.high - write.low), value)
            elif not entered.proves(every(at_least(write.low, floor), at_least(arguments_end, write.high))):
                if (write.high - self.top).terms or (write.low - self.top).terms:
                    raise BreachError("it writes below the stack that it wipes")
                is_in_frame = frame is not None and entered.proves(at_least(frame, write.high))
                if is_in_frame or value is None or any(variable.serial for variable in value.variables):
                    word = unknown(
                        ("a word of the frame", write.low - self.top, write.high - self.top), is_secret=write.is_secret
                    )
                    write = write._replace(value=lowered if frame is not None and write.low == frame - FLOOR else word)
                kept.pop(write[:2], None)
                kept[write[:2]] = write
        state.stack = (*kept.values(), Write(lowered, arguments_end, None, True))
        general, state.others = secret_registers("function")
        for number in SCRATCH:
            state.general[number] = general[number]
        state.flags, state.floors, state.compared, state.calls, state.unknowns = Flags("unknown"), (), (), 0, 0
        state.facts = frozenset()
        state.assume(self.given, at_least(lowered, self.deepest))
        if frame is not None:
            state.assume(at_least(_FLOOR_DEPTH, (frame - floor).bounds[0]))
        return Returned(state, lowered, tuple(wires.values()))

    def circumstances(self, returned: Returned) -> Iterator[Circumstance]:
        """The explorer is set up for each as it is given out."""
        start, floor, wires = returned
        processor, heeds_signals = start.processor, self.settings.signals != "ignore"
        lowest = self.lowest_of_all(processor) if heeds_signals else self.deepest - _BELOW_OTHER_FLOOR

        state = start.fork()
        state.stack += wires
        self.expect(processor, has_signals=False, own_floor=floor)
        yield Circumstance("", state, floor - (self.signal_room(processor) if heeds_signals else 0), ZERO)

        if heeds_signals and not processor.has_amx and not processor.is_under_run:
            self.expect(processor, has_signals=True, own_floor=floor)
            yield Circumstance(", after a signal", self._after_signal(returned), lowest, ZERO)

        state = start.fork()
        state.stack += (Write(ZERO, floor, None, is_given=True),)
        self.expect(processor, has_signals=True, own_floor=floor, may_follow_trail=True)
        yield Circumstance(", with anything below its floor", state, lowest, floor)

    def _after_signal(self, returned: Returned) -> SymbolicState:
        """Whatever overwrites a word of the tripwire changes the words' sum."""
        state, floor, wires = returned.state.fork(), returned.floor, returned.wires
        red_zone = floor + unknown("how far above the floor the signal came", 0, HIGHEST_ADDRESS)
        area = red_zone - register_area(state) - unknown("alignment of the register area", 0, _AREA_ALIGNMENT)
        state.assume(at_least(state.general[RSP] - RED_ZONE, red_zone))
        state.stack += (Write(area - _SIGFRAME - self.settings.handler_allowance, floor, None, is_given=True),)
        changes, hits = ZERO, list[Statement]()
        written = (0, _ALWAYS_WRITTEN), *(_WRITTEN_WITH_AVX if state.processor.vector_bytes >= 32 else ())
        for number, wire in enumerate(wires):
            change = unknown(("change to the tripwire", number))
            state.stack += (wire._replace(value=(wire.value or ZERO) + change),)
            changes += change
            hits += (every(at_least(wire.low, area + low), at_least(area + high, wire.high)) for low, high in written)
        state.assume(either(negation(either(*hits)), at_least(remainder(changes, WORD), 1)))
        return state


def stack_argument(offset: int) -> Sum:
    return unknown(("stack argument", offset), is_secret=True)
