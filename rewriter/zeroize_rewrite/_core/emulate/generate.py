"""Finds arguments with which a function returns, by trying them on the stock library.

Without a prototype every argument starts as a small number. When the call faults near address zero, one of them was
a pointer: the one that takes the fault with it when it is moved far away.
"""

from collections.abc import Sequence
from dataclasses import replace

from zeroize_rewrite._core.knowledge.prototype import Parameter

from .calls import Argument, Buffer, Filling, Run, TrialCall
from .endings import FaultError, StoppedError, TooLongError, UnmodelledError
from .machine import Machine

_BUFFER_SIZE = 16384  # holds the largest contexts and keys of common libraries
_NEAR, _FAR_AWAY = 1 << 16, 0x6000_0000_0000
# 32 is a valid length for most keys and digests. Random bytes reach more code; zeros make a valid context.
_GUESSES: tuple[tuple[Filling, int], ...] = (
    ("random", 32),
    ("zeros", 32),
    ("text", 16),
    ("zeros", 1),
    ("pointers", 0),
)
LONG = 600  # a length past the point at which ciphers change to their widest code
_MOST_HOPELESS = 2


def generate(
    machine: Machine,
    function: int,
    count: int,
    parameters: Sequence[Parameter],
    setup: tuple[int, ...],
    budget: int,
    largest: int = LONG,
) -> list[TrialCall] | StoppedError:
    """Calls that return, or why none did. `count` is the most arguments that it may take, `largest` the most in one.

    The first guess goes without `setup`, because a library often chooses other code once it is initialised.
    """
    kinds = [parameter.kind for parameter in parameters if parameter.kind != "float"]
    # A struct by value takes an unknown share of the registers, so the kinds after it say nothing.
    kinds = kinds[: kinds.index("other")] if "other" in kinds else kinds
    stops: list[StoppedError] = []
    for filling, number in (guess for guess in _GUESSES if guess[1] <= largest):
        buffer = Buffer(_BUFFER_SIZE, filling)
        by_kind: dict[str, Argument] = {"pointer": buffer, "callback": "callback"}
        arguments = (*(by_kind.get(kind, number) for kind in kinds), *[number] * (count - len(kinds)))
        call, run = _find_pointers(
            machine, function, TrialCall(arguments, setup if stops else (), budget), buffer, len(kinds)
        )
        if run.stop is None:
            longer = TrialCall(
                tuple(largest if isinstance(each, int) else each for each in call.arguments), setup, budget
            )
            other = machine.run(function, longer)
            return [call, longer] if other.stop is None and other.trace != run.trace else [call]
        stops.append(run.stop)
        if sum(isinstance(stop, TooLongError | UnmodelledError) for stop in stops) == _MOST_HOPELESS:
            break
    return next((stop for stop in stops if isinstance(stop, UnmodelledError)), stops[0])


def _find_pointers(
    machine: Machine, function: int, call: TrialCall, buffer: Buffer, first: int
) -> tuple[TrialCall, Run]:
    while _faults_near(run := machine.run(function, call), 0):
        for position in range(first, len(call.arguments)):
            is_number = isinstance(call.arguments[position], int)
            if is_number and _faults_near(machine.run(function, _with(call, position, _FAR_AWAY)), _FAR_AWAY):
                call = _with(call, position, buffer)
                break
        else:
            break
    return call, run


def _with(call: TrialCall, position: int, argument: Argument) -> TrialCall:
    return replace(call, arguments=(*call.arguments[:position], argument, *call.arguments[position + 1 :]))


def _faults_near(run: Run, place: int) -> bool:
    address = run.stop.address if isinstance(run.stop, FaultError) else None
    return address is not None and abs(address - place) < _NEAR
