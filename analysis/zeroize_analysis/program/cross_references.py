"""The cross-references of a whole file, from linear disassembly: its calls, and the addresses that it mentions.

They are approximate, and serve to choose the part of a large file whose functions are walked.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, FUNC, IFUNC, OBJECT, R, Section, Symbol
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.x86_64.decode import Decoder
from zeroize_analysis.x86_64.iced import plt_slot
from zeroize_analysis.x86_64.linear import Branch, count_mnemonics, disassemble, jumps_at_once, last_mnemonic
from zeroize_analysis.x86_64.scan import scan_fixed_pointers
from zeroize_analysis.x86_64.targets import Destination, Targets
from zeroize_analysis.x86_64.thunks import is_return_thunk, retpoline_at

_PLT_ALIGNMENT = 8
_START_FILES = 8  # about as many functions come with FDEs from the C library, however the rest was compiled
_LAST = ("call", "jmp", "ud2", "hlt")


class IncomingBranch(NamedTuple):
    """A call or a jump to a function's start."""

    caller: int
    site: int
    end: int
    is_call: bool


def linked_imports(image: Image) -> dict[int, str]:
    """In a static program, the C library's functions that are known by name, and the PLT entries of its IFUNCs."""
    if not image.is_static:
        return {}
    known = [s for s in image.local_symbols if s.defined and libc.is_known(s.name) and image.is_code(s.value)]
    found = {s.value: s.name for s in known if s.type == FUNC and not _is_ambiguous(s.name, s.is_global, known)}
    resolvers = {s.value: s.name for s in known if s.type == IFUNC}
    for plt in filter(None, map(image.section, (".plt", ".iplt", ".plt.sec"))):
        for start in range(plt.address, plt.address + plt.size, _PLT_ALIGNMENT):
            if (slot := plt_slot(image, start)) and (resolver := image.resolver_at(slot)) in resolvers:
                found[start] = resolvers[resolver]
    return found


def _is_ambiguous(name: str, is_global: bool, known: list[Symbol]) -> bool:
    """A static function of the program may be called `read` too."""
    return not is_global and sum(symbol.name == name for symbol in known) > 1


class CrossReferences:
    """A *function* here is a range of code that starts at a symbol, an FDE or the target of a call."""

    def __init__(self, image: Image, frames: UnwindTables) -> None:
        self.image, self.as_imports = image, linked_imports(image)
        self.targets = targets = Targets(image, frames, Decoder(image), self.as_imports)
        self.is_described = 2 * len(frames.all) > len(targets.starts) > _START_FILES  # most functions have an FDE
        ends = (end for start, end in self._sized if image.is_code(start) and not frames.at(end))
        cuts = sorted({*targets.boundaries, *ends, *(edge for extent in image.code_ranges for edge in extent)})
        code = disassemble(image, ((start, end) for start, end in pairwise(cuts) if image.is_code(start)))
        direct = [each for each in code.branches if not each.is_through_cell and image.is_code(each.target)]
        called = {each.target for each in direct if each.is_call and each.target != each.site + each.size}
        self._known_starts = targets.starts | {at for at in called if not frames.at(at) and not self._in_symbol(at)}
        self._cuts = sorted({*cuts, *self._known_starts})
        self._owners = self._find_owners(direct)
        self.functions = {at for at in self._known_starts if at not in self._owners and self._is_own(at)}
        self.branch_targets = {each.target for each in direct} | self._known_starts
        self.stretches = defaultdict[int, list[tuple[int, int]]](list)
        for start, end in pairwise(self._cuts):
            self.stretches[self._owners.get(start, start)].append((start, end))

        self.incoming_branches = defaultdict[int, list[IncomingBranch]](list)
        self.callees = defaultdict[int, set[int]](set)
        self.imports = defaultdict[int, set[str]](set)
        self.returning = set(map(self.owner, (*code.returns, *code.pointer_jumps)))
        self.looping = set(map(self.owner, code.loops))
        self.calling_pointers = set(map(self.owner, code.pointer_calls))
        self.jumping_to_pointers = set(map(self.owner, code.pointer_jumps))
        self.calling_the_system = set(map(self.owner, code.system_calls))
        # A mention leads from a function or a piece of data to another. Data is cut wherever something points.
        self.mentions = defaultdict[int, set[int]](set)
        self.mentioned_by = defaultdict[int, set[int]](set)
        for branch in code.branches:
            self._add_branch(branch)
        for site, address in code.mentions:
            self._add_mention(self.owner(site), address)
        self._add_data()
        self.callers = defaultdict[int, set[int]](set)
        for caller, callees in self.callees.items():
            for callee in callees:
                self.callers[callee].add(caller)
        self._calls = sorted([*code.pointer_calls, *(each.site for each in code.branches if each.is_call)])

    def owner(self, address: int) -> int:
        """The function, or else the range of code, that holds an address."""
        start = self._cuts[max(bisect_right(self._cuts, address) - 1, 0)]
        return self._owners.get(start, start)

    def size(self, function: int) -> int:
        return sum(end - start for start, end in self.stretches[function])

    def mnemonics(self, function: int) -> Counter[str]:
        return sum((count_mnemonics(self.image, *stretch) for stretch in self.stretches[function]), Counter[str]())

    def is_taken(self, function: int) -> bool:
        """Whether anything but a direct branch may lead to a function. If nothing does, its address may be computed."""
        return (
            function in self.mentioned_by
            or function in self.targets.exported
            or not self.incoming_branches.get(function)
        )

    def is_thunk(self, function: int) -> bool:
        """Whether a function jumps to another before there is room to patch in a jump."""
        is_against_spectre = retpoline_at(self.image, function) or is_return_thunk(self.image, function)
        return bool(is_against_spectre) or jumps_at_once(self.image, function)

    def cannot_fall_through(self, function: int) -> bool:
        """Whether a function cannot fall through into the next, unless a call at its end returns."""
        return all(last_mnemonic(self.image, *each) in _LAST for each in self.stretches[function])

    def has_call_between(self, low: int, high: int) -> bool:
        return bisect_left(self._calls, low) < bisect_left(self._calls, high)

    def mentioned_between(self, low: int, high: int) -> list[int]:
        return self._mentioned[bisect_left(self._mentioned, low) : bisect_left(self._mentioned, high)]

    def pointees(self, function: int, hops: int) -> Iterator[tuple[int, bool]]:
        """The functions that this one refers to through at most `hops` pieces of data, and whether through any."""
        return self._spread(function, self.mentions, hops)

    def holders(self, function: int, hops: int) -> Iterator[tuple[int, bool]]:
        """The functions that refer to this one, in the same form as `pointees`."""
        return self._spread(function, self.mentioned_by, hops)

    def _spread(self, function: int, edges: Mapping[int, set[int]], hops: int) -> Iterator[tuple[int, bool]]:
        seen, level = {function}, {function}
        for hop in range(hops + 1):
            found = set[int]().union(*(edges.get(each, ()) for each in level)) - seen
            seen |= found
            yield from ((each, hop > 0) for each in sorted(found & self.functions))
            level = found - self.functions

    def _is_own(self, address: int) -> bool:
        return self.targets.direct(address) == Destination(address) and not self._is_plt(address)

    def _is_plt(self, address: int) -> bool:
        return any(0 <= address - plt.address < plt.size for plt in self._plts)

    @cached_property
    def _plts(self) -> list[Section]:
        return list(filter(None, map(self.image.section, (".plt", ".plt.got", ".plt.sec", ".iplt"))))

    @cached_property
    def _sized(self) -> list[tuple[int, int]]:
        symbols = (*self.image.symbols, *self.image.local_symbols)
        return sorted(
            {(s.value, s.value + s.size) for s in symbols if s.defined and s.type in (FUNC, OBJECT) and s.size}
        )

    def _in_symbol(self, address: int) -> bool:
        """Whether an address lies past the first byte of a function or an object whose size is known."""
        index = bisect_left(self._sized, (address, 0))
        return index > 0 and address < self._sized[index - 1][1]

    def _find_owners(self, direct: Iterable[Branch]) -> dict[int, int]:
        """A compiler moves a function's rare paths far away, as a `.cold` part that only it jumps to."""
        sources, cold, called = defaultdict[int, set[int]](set), set(self.targets.cold_parts.declared), set[int]()
        for branch in direct:
            source, target = (self._cuts[bisect_right(self._cuts, at) - 1] for at in (branch.site, branch.target))
            if branch.is_call:
                called.add(target)
            elif source != target:
                sources[target].add(source)
                if branch.is_conditional and not self.image.local_symbols and target < source:
                    cold.add(target)
        parts = {at: min(sources[at]) for at in cold - called - self.targets.exported if len(sources[at]) == 1}
        return {part: owner for part, owner in parts.items() if owner not in parts}

    def _add_branch(self, branch: Branch) -> None:
        caller, image = self.owner(branch.site), self.image
        if branch.is_through_cell:
            to = self.targets.through(branch.target)
        elif image.is_code(branch.target):
            to = self.targets.direct(branch.target)
        else:
            return
        if self._is_plt(branch.site):
            return
        if to is None or (to.function is not None and self._is_plt(to.function)):  # a pointer, or an IFUNC
            (self.calling_pointers if branch.is_call else self.jumping_to_pointers).add(caller)
            slot = None if to is None else plt_slot(image, branch.target)
            self._add_mention(caller, slot or branch.target)
        elif to.function is None:
            self.imports[caller].add(to.imported or "")
        elif to.function in self.functions:
            self.callees[caller].add(to.function)
            self.incoming_branches[to.function].append(
                IncomingBranch(caller, branch.site, branch.site + branch.size, branch.is_call)
            )
        elif (host := self.owner(to.function)) == caller:
            return
        elif host in self.functions:
            self.callees[caller].add(host)
        if not branch.is_call and (to is None or not to.imported or libc.describe(to.imported).returns):
            self.returning.add(caller)

    def _add_mention(self, source: int, address: int) -> None:
        """Code may load a function's address from the GOT and call it many times, so that counts as a call too."""
        if address != source or source in self.functions:
            self.mentions[source].add(address)
            self.mentioned_by[address].add(source)
        if source in self.functions and (to := self.targets.through(address)) and self._is_in_got(address):
            if to.imported and self.image.symbols[self.image.relocations[address].symbol].type == FUNC:
                self.imports[source].add(to.imported)
            elif to.function in self.functions:
                self.callees[source].add(to.function)

    def _is_in_got(self, cell: int) -> bool:
        return self.image.is_slot(cell) or (self._got is not None and 0 <= cell - self._got.address < self._got.size)

    @cached_property
    def _got(self) -> Section | None:
        return self.image.section(".got")

    def _add_data(self) -> None:
        image = self.image
        pointers = scan_fixed_pointers(image)
        # No relocation identifies these words, and most that lead into the middle of something are numbers.
        pointers = {
            at: to for at, to in pointers.items() if to in self.functions or not (to % 8 or self._in_symbol(to))
        }
        for cell, relocation in image.relocations.items():
            target = image.resolver_at(cell) if relocation.type == R.IRELATIVE else image.pointer_at(cell)
            is_only_called = self._is_in_got(cell) and cell not in self.mentioned_by
            if target is not None and not image.is_listing(cell) and not is_only_called:
                pointers[cell] = target
        pointers = {cell: to for cell, to in pointers.items() if to in self.functions or not image.is_code(to)}
        edges = {edge for section in image.sections for edge in (section.address, section.address + section.size)}
        edges |= {edge for extent in self._sized for edge in extent}
        pieces = sorted(
            {image.start, *edges, *(at for at in (*self.mentioned_by, *pointers.values()) if not self._in_symbol(at))}
        )
        for address in [at for at in self.mentioned_by if self._in_symbol(at) and not image.is_code(at)]:
            self._add_mention(address, pieces[bisect_right(pieces, address) - 1])
        for cell, target in pointers.items():
            self._add_mention(pieces[bisect_right(pieces, cell) - 1], target)
        for hook in (image.entry, image.tags.get(DT.INIT), image.tags.get(DT.FINI)):
            if hook:
                self._add_mention(image.start, hook)
        self._mentioned = sorted(self.mentioned_by)
