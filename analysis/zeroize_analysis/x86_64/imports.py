"""What a caller's walk knows of an import."""

from functools import lru_cache

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Floats, RegisterEffects

from .decode import ARGUMENTS, IN_MMX, IN_RAX, IN_X87, RAX, WATCHED
from .formats import floats_in, format_position
from .state import PathState
from .summary import ANY_EFFECTS, SCRATCH, Callee
from .targets import Destination
from .values import Address

_AFTER_PLAIN_IMPORT = RegisterEffects(IN_X87 | IN_MMX, IN_RAX, WATCHED & ~(IN_RAX | IN_X87 | IN_MMX))
_TLS_DESCRIPTOR = Callee(True, RegisterEffects(WATCHED & ~IN_RAX, IN_RAX, 0), frozenset(SCRATCH) - {RAX})


@lru_cache(maxsize=1 << 12)
def imported(name: str) -> Callee:
    if name == libc.TLS_DESCRIPTOR:
        return _TLS_DESCRIPTOR
    facts = libc.describe(name)
    return Callee(facts.returns, _AFTER_PLAIN_IMPORT if facts.is_plain else ANY_EFFECTS)


def is_seen_to_return(to: Destination) -> bool:
    return to.imported is None or libc.is_known(to.imported)


def floats_converted(image: Image, state: PathState, name: str) -> Floats:
    """By a call to an import, if that takes a format and the register for it is known."""
    position = format_position(name)
    value = None if position is None else state.registers[ARGUMENTS[position]]
    formats = [value] if isinstance(value, int) else value.choices if isinstance(value, Address) else ()
    return max((floats_in(image, address) for address in formats), default=Floats.NONE)
