"""How a check says that it failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from zeroize_rewrite._errors import VerificationError


class BreachError(Exception):
    """The code under test broke the contract."""


@contextmanager
def blaming(what: str) -> Iterator[None]:
    try:
        yield
    except BreachError as breach:
        raise VerificationError(f"{what}: {breach}") from None
