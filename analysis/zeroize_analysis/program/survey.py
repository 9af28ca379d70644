"""Finds out which addresses are functions, and has each of them summarised."""

from collections.abc import Iterable

from zeroize_analysis.elf.image import IFUNC, R
from zeroize_analysis.x86_64.flows import combined
from zeroize_analysis.x86_64.summary import Summary
from zeroize_analysis.x86_64.targets import Targets

from .summaries import Summaries
from .switches import EngineError, jump_targets


class Survey:
    def __init__(self, targets: Targets, summaries: Summaries) -> None:
        self.targets, self.image, self._summaries = targets, targets.image, summaries
        self.functions: dict[int, Summary] = {}
        self.instructions: set[int] = set()
        self.uses = combined(())
        self.doubtful: set[int] = set()  # functions that have neither a symbol nor an FDE, and that a pointer leads to
        self.notes: list[str] = []
        self._roots: set[int] = set()
        relocations = self.image.relocations
        self.resolvers = {r.addend for r in relocations.values() if r.type == R.IRELATIVE}
        self.resolvers |= {symbol.value for _, symbol in self.image.exports if symbol.type == IFUNC}
        cells = [cell for cell, relocation in relocations.items() if relocation.type != R.JUMP_SLOT]
        self._in_data = {target for cell in cells if (target := self.image.pointer_at(cell)) is not None}

    def add(self, roots: Iterable[int]) -> None:
        """Takes in these functions and all that they call."""
        self._roots.update(roots)
        self._summaries.settle(self._roots)
        self._gather()

    def add_everything(self, entries: Iterable[int]) -> None:
        described = {start for start in self.targets.starts if self.targets.direct(start).slot is None}
        self.add({*entries, *described, *self.resolvers, *(symbol.value for _, symbol in self.image.exports)})
        self._add_doubtful()
        if stale := self._consult_angr():
            self._summaries.settle((), stale)
            self._gather()
            self._add_doubtful()

    def taken_code(self) -> set[int]:
        return set(filter(self.image.is_code, {*self._in_data, *self.uses.loads.values(), *self.uses.computed}))

    def _gather(self) -> None:
        """A function that only a wrong guess led to is left out."""
        found, pending = {}, list(self._roots)
        while pending:
            if (entry := pending.pop()) not in found:
                found[entry] = self._summaries[entry]
                pending += found[entry].callees
        self.functions = dict(sorted(found.items()))
        self.instructions = set().union(*(summary.instructions for summary in found.values()))
        self.uses = combined(summary.uses for summary in found.values())

    def _add_doubtful(self) -> None:
        """A taken address with no symbol and no FDE is data among the code, a label, or a function after all."""
        tried: set[int] = set()
        while candidates := set(filter(self._may_be_function, self.taken_code() - self.functions.keys() - tried)):
            tried |= candidates
            self._summaries.settle(candidates)
            plausible = {address for address in candidates if self._summaries[address].is_plausible}
            labels = {at for address in plausible for at in self._summaries[address].instructions if at > address}
            if found := (plausible - labels) | (candidates & self.targets.starts):
                self.doubtful |= found - self.targets.starts
                self.add(found)

    def _may_be_function(self, address: int) -> bool:
        if address in self.targets.starts:
            return True
        if self.targets.direct(address).slot is not None or address in self.uses.pinned:
            return False
        return not self.targets.frames.at(address) and address not in self.instructions

    def _consult_angr(self) -> set[int]:
        """The functions in which angr knows of code that the walk did not reach."""
        targets = self.targets
        jumps = {jump for summary in self.functions.values() for jump in summary.switches}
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
