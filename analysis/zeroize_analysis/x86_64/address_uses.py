"""Gathers what code does with addresses in the image. An address gets out unless it is seen to go somewhere else."""

from collections.abc import Iterable, Mapping

from zeroize_analysis.facts import Problem

from .summary import AddressUses, Store
from .values import Address, Incoming, Pointer, TableEntry, Value, address, incoming_in, pointers_in


class AddressTracker:
    """The `AddressUses` of a walk that is still going on."""

    def __init__(self) -> None:
        self.leaked: set[Pointer] = set()
        self.stepped_back: set[Pointer] = set()
        self.stores: set[Store] = set()
        self.loads: dict[int, int] = {}
        self.pinned: dict[int, Problem] = {}
        self.computed: dict[int, Problem] = {}
        self.switch_tables: set[int] = set()
        self.called_tables: set[int] = set()
        self.leaked_tables: set[int] = set()
        self.inputs: set[int] = set()  # registers whose incoming values are used
        self._made: set[Pointer] = set()
        self._followed: set[Pointer] = set()

    def make(self, value: Pointer) -> None:
        """Notes that a register gets this value."""
        self._made.update(_singly(value))

    def follow(self, value: Pointer) -> None:
        """Notes that a value is called, read through, or stored where the analysis keeps track of it."""
        self._followed.update(_singly(value))

    def leak(self, value: Value) -> None:
        """Notes that a value goes where the walk does not follow it."""
        if isinstance(value, Incoming):
            self.inputs.add(value.register)
        elif isinstance(value, TableEntry):
            self.leaked_tables.add(value.table)
        elif value is not None:
            self.leaked |= pointers_in(value)
            self.inputs |= incoming_in(value)

    def pin(self, value: Value, site: int) -> None:
        """Notes that a value is read through or computed with, so a trampoline's address cannot take its place."""
        if isinstance(value, Address):
            for choice in value.choices:
                self.pinned.setdefault(choice, Problem("its address is used as data", site))

    def frozen(self) -> AddressUses:
        return AddressUses(
            leaked=frozenset(self.leaked | (self._made - self._followed)),
            stepped_back=frozenset(self.stepped_back),
            stores=frozenset(self.stores),
            loads=self.loads,
            pinned=self.pinned,
            computed=self.computed,
            switch_tables=frozenset(self.switch_tables),
            called_tables=frozenset(self.called_tables),
            leaked_tables=frozenset(self.leaked_tables),
        )


def combined(parts: Iterable[AddressUses]) -> AddressUses:
    whole = AddressTracker()
    for part in parts:
        whole.leaked |= part.leaked
        whole.stepped_back |= part.stepped_back
        whole.stores |= part.stores
        whole.loads |= part.loads
        whole.switch_tables |= part.switch_tables
        whole.called_tables |= part.called_tables
        whole.leaked_tables |= part.leaked_tables
        _keep_least(whole.pinned, part.pinned)
        _keep_least(whole.computed, part.computed)
    return whole.frozen()


def _singly(value: Pointer) -> Iterable[Pointer]:
    return map(address, value.choices) if isinstance(value, Address) and len(value.choices) > 1 else (value,)


def _keep_least(kept: dict[int, Problem], more: Mapping[int, Problem]) -> None:
    """Which of two reasons is given must not depend on which function came first."""
    for place, problem in more.items():
        kept[place] = min(problem, kept.get(place, problem))
