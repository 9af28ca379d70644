"""Function discovery: finds out which addresses are functions, and has each of them summarised."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from zeroize_analysis.elf.structures import DT, IFUNC, R
from zeroize_analysis.facts import RETURN_ADDRESS
from zeroize_analysis.x86_64.address_uses import combined
from zeroize_analysis.x86_64.summary import Summary
from zeroize_analysis.x86_64.targets import Targets
from zeroize_analysis.x86_64.values import Address, TableEntry, cell_of

from .engine import EngineError
from .jump_tables import jump_targets
from .summaries import Summaries

# Data does not decode to this many instructions that keep the psABI on every path and then return.
_TOO_LONG_FOR_DATA = 32


class FunctionDiscovery:
    def __init__(self, targets: Targets, summaries: Summaries) -> None:
        self.targets, self.image, self._summaries = targets, targets.image, summaries
        self.functions: dict[int, Summary] = {}
        self.instructions: set[int] = set()
        self.labels: set[int] = set()
        self.uses = combined(())
        self.doubtful: set[int] = set()  # these behave as functions, but may be data or labels
        self.notes: list[str] = []
        self._roots: set[int] = set()
        relocations = self.image.relocations
        self.resolvers = {r.addend for r in relocations.values() if r.type == R.IRELATIVE}
        self.resolvers |= {symbol.value for _, symbol in self.image.exports if symbol.type == IFUNC}
        hooks = (self.image.tags.get(tag, 0) for tag in (DT.INIT, DT.FINI))
        self.run_by_loader = self.resolvers | set(filter(self.image.is_code, hooks))
        cells = [cell for cell, r in relocations.items() if r.type != R.JUMP_SLOT and not self.image.is_listing(cell)]
        self.in_data = {target for cell in cells if (target := self.image.pointer_at(cell)) is not None}

    def add(self, roots: Iterable[int]) -> None:
        """Adds these functions and all that they call."""
        self._roots.update(roots)
        self._summaries.settle(self._roots)
        self._gather()

    def add_with_choices(self, entries: set[int]) -> None:
        """Adds only the entries, what they call, and every function that an IFUNC on the way may choose."""
        wanted = entries
        while not wanted <= self._roots:
            self.add(wanted)
            transfers = (transfer for summary in self.functions.values() for transfer in summary.transfers.values())
            cells = {cell_of(pointer) for transfer in transfers for pointer in transfer.pointers}
            resolvers = self.resolvers & {*entries, *(self.image.resolver_at(cell) for cell in cells if cell)}
            returned = (each for at in resolvers & self.functions.keys() for each in self.functions[at].returned)
            choices = set[int]().union(*(each.choices for each in returned if isinstance(each, Address)))
            wanted = resolvers | set(filter(self.image.is_code, choices))

    def add_everything(self, entries: Iterable[int]) -> None:
        described = {start for start in self.targets.starts if self.targets.direct(start).slot is None}
        self.add({*entries, *described, *self.targets.exported, *self.run_by_loader})
        self._add_doubtful()
        if self.add_cases_from_angr():
            self._add_doubtful()

    def add_cases_from_angr(self) -> bool:
        """Walks again the functions in which angr finds more cases, and tells whether there were any."""
        if stale := self._consult_angr():
            self._summaries.settle((), stale)
            self._gather()
        return bool(stale)

    def taken_code(self) -> set[int]:
        taken = {*self.in_data, *self.uses.loads.values(), *self.uses.computed, *self._undescribed_offsets()}
        return set(filter(self.image.is_code, taken))

    def _undescribed_offsets(self) -> Iterator[int]:
        """Code without an FDE that a table of offsets leads to, where the table is used for more than a switch."""
        for table in self.uses.leaked_tables - self.uses.switch_tables:
            entries = takewhile(self.image.is_code, self.targets.entries(TableEntry(table, table)))
            yield from (entry for entry in entries if not self.targets.frames.at(entry))

    def _gather(self) -> None:
        """Collects what the roots reach. A function that only `LikelyCallees` suggested is left out."""
        found, pending = {}, list(self._roots)
        while pending:
            if (entry := pending.pop()) not in found:
                found[entry] = self._summaries[entry]
                pending += found[entry].callees
        self.functions = dict(sorted(found.items()))
        self.instructions = set().union(*(summary.instructions for summary in found.values()))
        self.labels = set().union(*(summary.labels for summary in found.values()))
        self.uses = combined(summary.uses for summary in found.values())

    def _add_doubtful(self) -> None:
        """A taken address where no symbol or FDE starts is data among the code, a label, or a function after all."""
        tried: set[int] = set()
        while candidates := set(filter(self._may_be_function, self.taken_code() - self.functions.keys() - tried)):
            tried |= candidates
            self._summaries.settle(candidates)
            plausible = {address for address in candidates if self._summaries[address].is_plausible}
            labels = set[int]().union(*(self._summaries[address].labels for address in plausible))
            plausible -= {at for at in labels if self.targets.frames.at(at)}
            if found := plausible | (candidates & self.targets.starts):
                self.doubtful |= {address for address in found if not self._is_certain(address)}
                self.add(found)

    def _is_certain(self, address: int) -> bool:
        if address in self.targets.starts:
            return True
        summary = self._summaries[address]
        is_apart = address not in self.instructions and not self.targets.frames.at(address)
        return is_apart and bool(summary.function.returns_at) and len(summary.instructions) >= _TOO_LONG_FOR_DATA

    def _may_be_function(self, address: int) -> bool:
        if address in self.targets.starts:
            return True
        if self.targets.direct(address).slot is not None or address in self.uses.pinned:
            return False
        # With no FDE to end a function, what its jump takes for a label may as well be the next function.
        frame = self.targets.frames.at(address)
        return frame is None or (address not in self.labels and frame.row(address).depth == RETURN_ADDRESS)

    def _consult_angr(self) -> set[int]:
        """The functions in which angr knows of code that the walk did not reach."""
        targets = self.targets
        jumps = {jump for summary in self.functions.values() for jump in summary.switches if self._has_gap(jump)}
        if not jumps:
            return set()
        try:
            found = jump_targets(self.image, {targets.extent(jump) for jump in jumps})
        except EngineError as error:
            self.notes.append(f"angr failed ({error}), so jump tables were read without its second opinion")
            return set()
        for jump in jumps & found.keys():
            missed = found[jump] - self.instructions
            if missed and (cases := missed & targets.instruction_starts(*targets.extent(jump))):
                targets.extra_cases[jump] = cases
        return {entry for entry, summary in self.functions.items() if summary.switches & targets.extra_cases.keys()}

    def _has_gap(self, jump: int) -> bool:
        """Whether the function around a jump has code that no walk reached. Elsewhere angr could add nothing."""
        start, end = self.targets.extent(jump)
        unreached = self.targets.instruction_starts(start, end) - self.instructions
        return any(self.targets.decoder.past_padding(address, self.instructions) == address for address in unreached)
