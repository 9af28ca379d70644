"""Works out the wipe for each release function, and looks for the ways to release a block that pass none of them."""

import fnmatch
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from zeroize_analysis.program.cross_references import CrossReferences
from zeroize_analysis.program.graph import graph_of
from zeroize_analysis.program.liveness import reads_at_entry
from zeroize_analysis.x86_64 import usage
from zeroize_analysis.x86_64.iced import decode_range
from zeroize_patches.release_specs import Release, ReleaseWipe, Resize, Shrink, Switch
from zeroize_patches.x86_64.abi import ARGUMENTS

from zeroize_rewrite._core.knowledge.allocators import AllocatorProfile, Interface, ResizeRule, Use
from zeroize_rewrite._core.knowledge.releases import FunctionNames, Pool, prefixes
from zeroize_rewrite._core.knowledge.switches import find_switch

from .analysed import AnalysedLibrary

_XMM_BYTES = 16
# The last argument in a register that the wipe for each kind of function reads.
_LAST_READ = {"realloc": 2, "rallocx": 3, "arena_ralloc": 6}
_LAST_READ_IN_PLACE = 4


class WipedFunction(NamedTuple):
    name: str
    address: int
    wipe: ReleaseWipe

    def __str__(self) -> str:
        return f"{self.name} at {self.address:#x}"


@dataclass(frozen=True)
class AllocatorWipes:
    name: str
    functions: list[WipedFunction] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    switch: Switch | None = None


class ReleaseFinder:
    def __init__(self, library: AnalysedLibrary, xrefs: CrossReferences, names: FunctionNames) -> None:
        self.xrefs, self.names, self.site = xrefs, names, library.room.entry_patch_site
        image = library.image
        comment = image.section_bytes(section) if (section := image.section(".comment")) else b""
        self._is_all_gcc = b"GCC" in comment and b"clang" not in comment and b"rustc" not in comment

    def of_profile(self, profile: AllocatorProfile, use: Use) -> AllocatorWipes:
        if profile.switch:
            switch = find_switch(self.xrefs.image, profile.switch)
            gaps = [] if switch else [f"no default can be changed in this build; {profile.advice}"]
            return AllocatorWipes(profile.name, gaps=gaps, switch=switch)
        assert profile.interface
        if use is Use.CONTAINS:
            return AllocatorWipes(profile.name, gaps=[f"no symbol shows its release functions; {profile.advice}"])
        found = prefixes(self.names, profile.interface)
        if len(found) != 1:
            return AllocatorWipes(profile.name, gaps=[f"the names of its functions are not known; {profile.advice}"])
        return _ProfileReader(self, profile, profile.interface, found.pop(), use is Use.PROVIDES).read()

    def of_pool(self, pool: Pool) -> AllocatorWipes:
        rule, function, measure = pool.rule, pool.function, pool.size_function
        wipe = Release(
            site=self.site(function),
            argument=rule.argument,
            size=rule.size,
            size_argument=rule.size_argument,
            size_function=measure,
            size_function_arguments=rule.size_function_arguments or (rule.argument,),
            size_bits=rule.size_bits or rule.USUAL_SIZE_BITS,
            keep=rule.keep,
            saves_vectors=measure is not None and self._may_use_vectors(measure),
        )
        found, wiped = AllocatorWipes(f"the pool of {pool.name}"), WipedFunction(pool.name, function, wipe)
        read = {rule.argument, *rule.size_function_arguments, *filter(None, [rule.size_argument])}
        if why := self.missing_argument(function, read) or self._obstacle_to_measuring(function, wipe):
            found.gaps.append(f"{wiped} does not wipe, as {why}")
            return found
        found.functions.append(wiped)
        clones = self.names.clones_of([pool.name]) & self.xrefs.functions
        found.gaps.extend(
            f"{self.describe(clone)} is the compiler's copy of it; build the pool with noipa, or give the copy a rule"
            for clone in sorted(clones)
            if self.xrefs.callers[clone] - clones - {function}
        )
        if not clones and not self._is_used(function):
            found.gaps.append(f"nothing calls {wiped}, so the compiler has inlined it; build it with noinline")
        return found

    def describe(self, function: int) -> str:
        return f"{next(iter(self.names.by_address.get(function, ())), 'the function')} at {function:#x}"

    def missing_argument(self, function: int, positions: Iterable[int]) -> str | None:
        """LLVM drops an argument that a function does not read from the calls to it. gcc would rename the function."""
        if self._is_all_gcc or not self.xrefs.callers[function]:
            return None
        for position in sorted(positions):
            if not reads_at_entry(self.xrefs, function, ARGUMENTS[position - 1]):
                return f"it is not seen to read its argument {position}, which its callers may then not pass"
        return None

    def _is_used(self, function: int) -> bool:
        xrefs = self.xrefs
        return bool(xrefs.callers[function]) or function in xrefs.mentioned_by or function in xrefs.targets.exported

    def _leaves_the_file(self, function: int) -> bool:
        xrefs = self.xrefs
        return bool(xrefs.imports[function]) or function in xrefs.calling_pointers

    def _vector_width(self, function: int) -> int:
        code = (each for stretch in self.xrefs.stretches[function] for each in decode_range(self.xrefs.image, *stretch))
        return max((usage.usage_of(each).width for each in code), default=0)

    def _below(self, function: int) -> set[int]:
        return set(graph_of([function], self.xrefs.callees.__getitem__))

    def _may_use_vectors(self, function: int) -> bool:
        return any(
            self._leaves_the_file(each) or each in self.xrefs.jumping_to_pointers or self._vector_width(each)
            for each in self._below(function)
        )

    def _obstacle_to_measuring(self, function: int, wipe: Release) -> str | None:
        """The wipe saves only the low 16 bytes of a vector register. None survives a call that leaves the file."""
        if wipe.size_function is not None and function in self._below(wipe.size_function):
            return "its size function calls it"
        if not wipe.saves_vectors or any(map(self._leaves_the_file, self._below(function))):
            return None

        def callers(each: int) -> Iterable[int]:
            return () if self._leaves_the_file(each) else self.xrefs.callers[each]

        wide = [each for each in graph_of([function], callers) if self._vector_width(each) > _XMM_BYTES]
        return f"{self.describe(min(wide))} may keep a register that its size function changes" if wide else None


class _ProfileReader:
    def __init__(
        self, finder: ReleaseFinder, profile: AllocatorProfile, interface: Interface, prefix: str, is_library: bool
    ) -> None:
        self._finder, self._xrefs, self._profile, self._interface = finder, finder.xrefs, profile, interface
        self._prefix, self._is_library = prefix, is_library
        self._found = AllocatorWipes(profile.name)
        self._measure, self._size_class = self._first(*interface.measure), self._first(interface.size_class)
        self._handled: dict[int, str] = {}  # the functions that wipe, need not, or have been listed as gaps

    def read(self) -> AllocatorWipes:
        interface = self._interface
        sized = self._all(*interface.sized_release)
        for function, name in (self._all(*interface.release) | sized).items():
            self._add_release(function, name, function in sized)
        if not self._handled:
            return AllocatorWipes(
                self._profile.name, gaps=[f"it has no known release function; {self._profile.advice}"]
            )
        releases = set(self._handled)
        wrappers = self._all(*interface.wrappers, *(interface.library_wrappers if self._is_library else ()))
        for function, name in wrappers.items():
            callees = self._xrefs.callees[function]
            if function not in releases and not (callees and callees <= releases | wrappers.keys()):
                self._add_release(function, name, is_sized=False)
        in_place = self._add_shrink()
        for rule in sorted(interface.resize, key=lambda rule: not rule.instead_of):
            self._add_resize(rule, in_place)
        self._found.gaps.extend([*self._inlined_copies(), *self._unreached(), *self._not_passing_on()])
        return self._found

    def _globs(self, names: Iterable[str | None]) -> list[str]:
        return [name.format(self._prefix) for name in names if name]

    def _all(self, *names: str | None) -> dict[int, str]:
        return self._finder.names.matching(self._globs(names))

    def _first(self, *names: str | None) -> int | None:
        """A name that several functions share tells nothing."""
        return next((min(found) for name in names if len(found := self._all(name)) == 1), None)

    def _add(self, function: int, name: str, wipe: ReleaseWipe, last_read: int) -> bool:
        if len(self._finder.names.named(name)) > 1:
            self._leave(function, name, "another function has the same name")
        elif why := self._finder.missing_argument(function, [last_read]):
            self._leave(function, name, why)
        else:
            self._handled[function] = name
            self._found.functions.append(WipedFunction(name, function, wipe))
            return True
        return False

    def _leave(self, function: int, name: str, why: str) -> None:
        self._handled[function] = name
        self._found.gaps.append(f"{name} at {function:#x} does not wipe, as {why}")

    def _lacking(self, *names: str | None) -> str:
        name = self._globs(names)[0]
        return f"the file lacks {name}; link it with -Wl,--undefined={name}"

    def _add_release(self, function: int, name: str, is_sized: bool) -> None:
        site = self._finder.site(function)
        if self._measure is not None:
            self._add(function, name, Release(site, size_function=self._measure), 1)
        elif is_sized:
            self._add(function, name, Release(site, size_argument=2), 2)
        else:
            self._leave(function, name, self._lacking(*self._interface.measure))

    def _add_shrink(self) -> int | None:
        """Gives the function that resizes a block in place, if it now wipes."""
        interface = self._interface
        for function, name in self._all(interface.resize_in_place).items():
            if self._measure is None:
                self._leave(function, name, self._lacking(*interface.measure))
            elif self._size_class is None:
                self._leave(function, name, self._lacking(interface.size_class))
            else:
                wipe = Shrink(self._finder.site(function), self._measure, self._size_class)
                return function if self._add(function, name, wipe, _LAST_READ_IN_PLACE) else None
        return None

    def _add_resize(self, rule: ResizeRule, in_place: int | None) -> None:
        interface, measure = self._interface, self._measure
        allocate, release = self._first(*rule.allocate), self._first(*rule.release)
        for function, name in self._all(rule.function).items():
            if function in self._handled or (rule.instead_of and measure is not None):
                continue
            if allocate is None or release is None:
                self._leave(function, name, self._lacking(*(rule.allocate if allocate is None else rule.release)))
            elif measure is None and not rule.instead_of:
                self._leave(function, name, self._lacking(*interface.measure))
            else:
                wipe = Resize(
                    site=self._finder.site(function),
                    signature=rule.signature,
                    sizing=interface.sizing,
                    allocate=allocate,
                    release=release,
                    release_takes_size=release in self._all(*interface.sized_release),
                    measure=measure,
                    in_place=in_place,
                    size_class=in_place and self._size_class,
                )
                self._add(function, name, wipe, _LAST_READ[rule.signature])
                self._handled |= self._all(*rule.instead_of)

    def _outside_callers(self, functions: Collection[int]) -> list[int]:
        """Those that are neither among the functions, nor handled, nor the allocator's internal ones."""
        callers = {caller for each in functions for caller in self._xrefs.callers[each]}
        names, internal = self._finder.names.by_address, self._globs(self._interface.internal)
        return [
            caller
            for caller in sorted(callers.difference(functions, self._handled))
            if not any(fnmatch.filter((n.partition(".")[0] for n in names.get(caller, ())), glob) for glob in internal)
        ]

    def _inlined_copies(self) -> Iterator[str]:
        clones = self._finder.names.clones_of([*self._globs(self._interface.inner), *self._handled.values()])
        for caller in self._outside_callers({*self._all(*self._interface.inner), *clones}):
            if self._is_library and caller not in self._finder.names.by_address:
                continue  # the library holds no code of the program, and its exports are checked
            yield (
                f"{self._finder.describe(caller)} releases blocks with inlined code of the allocator;"
                " build the allocator without link-time optimisation"
            )

    def _unreached(self) -> Iterator[str]:
        """A call from another file shows among that file's imports."""
        for function, name in self._all(*self._interface.unreached).items():
            for caller in () if self._is_library else self._outside_callers({function}):
                yield f"{self._finder.describe(caller)} calls {name}, which wipes nothing; free each block first"

    def _not_passing_on(self) -> Iterator[str]:
        """Two steps lead through one unnamed function. More would find the release of the allocator's own records."""
        functions = self._all(*self._interface.passing_on) if self._is_library else {}
        callees = self._xrefs.callees
        for function in sorted(functions.keys() - self._handled.keys()):
            reached = callees[function].union(*(callees[each] for each in callees[function])) - {function}
            if reached.isdisjoint(self._handled) and reached.isdisjoint(functions):
                yield f"{self._finder.describe(function)} is not seen to call a release function that wipes"
