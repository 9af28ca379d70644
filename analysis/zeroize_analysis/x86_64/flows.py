"""Gathers what code does with addresses in the image."""

from collections.abc import Iterable, Mapping

from zeroize_analysis.facts import Problem

from .summary import AddressUses, Store
from .values import Pointer, Value, pointers_in


class Flows:
    """The `AddressUses` of a walk that is still going on."""

    def __init__(self) -> None:
        self.leaked: set[Pointer] = set()
        self.stores: set[Store] = set()
        self.loads: dict[int, int] = {}
        self.pinned: dict[int, Problem] = {}
        self.computed: dict[int, Problem] = {}

    def leak(self, value: Value) -> None:
        if value is not None:
            self.leaked |= pointers_in(value)

    def frozen(self) -> AddressUses:
        return AddressUses(frozenset(self.leaked), frozenset(self.stores), self.loads, self.pinned, self.computed)


def combined(parts: Iterable[AddressUses]) -> AddressUses:
    whole = Flows()
    for part in parts:
        whole.leaked |= part.leaked
        whole.stores |= part.stores
        whole.loads |= part.loads
        _keep_least(whole.pinned, part.pinned)
        _keep_least(whole.computed, part.computed)
    return whole.frozen()


def _keep_least(kept: dict[int, Problem], more: Mapping[int, Problem]) -> None:
    """Which of two reasons is given must not depend on which function came first."""
    for address, problem in more.items():
        kept[address] = min(problem, kept.get(address, problem))
